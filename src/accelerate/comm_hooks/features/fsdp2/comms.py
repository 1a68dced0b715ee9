"""The reduce-scatter and the all-gather that take the place of one parameter group's own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor

from ...averaging.routes import RoutedCollective
from ...codecs.base import Codec
from ...collectives.base import Collective
from ...collectives.segment import Segment
from ...runtime.clock import Timestamp
from ...runtime.executor import run_overlapped
from ...runtime.gloo import is_gloo
from ...runtime.transport import all_reduce_bytes
from .compression import Compression
from .fsdp_internals import Comm, ParameterGroup, ShardedParameter
from .layout import TensorInfos, gradient_segments, weight_segments


# Which parameters are unused may change with every step, and each set needs a plan of its own.
_PLANS_KEPT = 8


class Replacement:
    """
    Stands in for one of a parameter group's collectives.

    Args:
        native: FSDP2's own, which still allocates the tensors and sends whatever stays exact.
    """

    def __init__(self, compression: Compression, params: ParameterGroup, infos: TensorInfos, native: Comm) -> None:
        self.native = native
        self.allocate = native.allocate
        self.send_exact: Callable[..., dist.Work | None] = native
        self._compression = compression
        self._params = params
        self._infos = infos

    @contextmanager
    def _waiting(self, waits: list[tuple[Timestamp, Timestamp]]) -> Iterator[None]:
        """Times the block, and keeps the script's autocast away from the codecs."""
        device, stats = self._compression.device, self._compression.stats
        start = Timestamp(device)
        with torch.autocast(device.type, enabled=False):
            yield
        waits.append((start, Timestamp(device)))
        stats.add_wait(*waits[-1])


class ReduceScatter(Replacement):
    """Averages a parameter group's gradients. As in plain FSDP2, an inf reaches only its shard's owner."""

    def __init__(self, compression: Compression, params: ParameterGroup, infos: TensorInfos, native: Comm) -> None:
        super().__init__(compression, params, infos, native)
        self._plan = lru_cache(_PLANS_KEPT)(self._make_plan)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: dist.ReduceOp,
        async_op: bool = False,
    ) -> None:
        sync, codec = self._compression.join_sync()
        compresses = codec is not None and input_tensor.is_floating_point() and len(input_tensor) > 0
        with self._waiting(sync.waits):
            if codec is not None and compresses:
                self._average(input_tensor, group, codec)
                average = input_tensor.view(group.size(), -1)[group.rank()]
                torch.mul(average, self._factor(op, group.size()), out=output_tensor)
            else:
                self.send_exact(output_tensor, input_tensor, group, op)
        # gloo has no reduce-scatter, and all-reduces instead.
        plain = all_reduce_bytes(input_tensor, group.size()) / (1 if is_gloo(group, input_tensor.device) else 2)
        self._compression.count_plain(group, plain, is_sent=not compresses)
        if (replicas := self._params.replicate_group) is not None and self._params.all_reduces:
            self._compression.count_plain(replicas, all_reduce_bytes(output_tensor, replicas.size()), is_sent=True)
            self._end = sync.waits[-1][1]

    def after_all_reduce(self, gradients: Tensor) -> None:
        """Counts the time of HSDP's all-reduce, which follows the reduce-scatter."""
        self._compression.stats.add_wait(self._end, Timestamp(self._compression.device))

    def _factor(self, op: dist.ReduceOp, ranks: int) -> float:
        """What turns the average into the result of `op`. FSDP2 sums float16, and premultiplies by a user's factor."""
        if op == dist.ReduceOp.AVG:
            return 1
        return ranks if op == dist.ReduceOp.SUM else ranks / self._params.divide_factor

    def _make_plan(
        self, parameters: tuple[ShardedParameter, ...], length: int, group: dist.ProcessGroup, codec: Codec
    ) -> tuple[RoutedCollective, tuple[Segment, ...]]:
        segments = gradient_segments(parameters, self._infos, group.size(), length)
        return self._compression.for_gradients(group, codec), segments

    def _average(self, flat: Tensor, group: dist.ProcessGroup, codec: Codec) -> None:
        compression = self._compression
        collective, segments = self._plan(self._params.reduced_parameters(), len(flat), group, codec)
        sample = compression.sampler.sample(compression.transport(group), flat, segments)
        run_overlapped(chain(sample, collective.reduce_scatter(flat, segments)))
        compression.sampler.compare()


class AllGather(Replacement):
    """
    Gathers a parameter group's weights, in training as `int8` if asked. It rounds only FSDP2's copy of them. The
    same shard always rounds the same way, so backward sees what forward saw.
    """

    def __init__(self, compression: Compression, params: ParameterGroup, infos: TensorInfos, native: Comm) -> None:
        super().__init__(compression, params, infos, native)
        # By which parameters are trained.
        self._plans: dict[tuple[bool, ...], tuple[Collective, dict[torch.dtype, tuple[Segment, ...]]]] = {}

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> dist.Work | None:
        compression, params, work = self._compression, self._params, None
        # Partly resharded weights have been rounded already.
        stays_exact = params.is_partly_resharded or any(parameter.gathers_itself for parameter in params.parameters)
        codec = None if stays_exact or not compression.rounding.applies_to(params) else compression.weight_codec
        with self._waiting([]):
            if codec is None:
                work = self.send_exact(output_tensor, input_tensor, group, async_op)
            else:
                self._gather(output_tensor, group, codec)
        compression.count_plain(group, (group.size() - 1) * input_tensor.nbytes, is_sent=codec is None)
        return work

    def _gather(self, flat: Tensor, group: dist.ProcessGroup, codec: Codec) -> None:
        """FSDP2's input is this rank's row of `flat`."""
        trained = tuple(parameter.requires_grad for parameter in self._params.parameters)
        if trained not in self._plans:
            by_type = weight_segments(self._params.parameters, self._infos, group.size(), flat)
            self._plans = {trained: (self._compression.collective(group, codec), by_type)}
        collective, by_type = self._plans[trained]
        run_overlapped(chain(*(collective.all_gather(flat.view(dtype), by_type[dtype]) for dtype in by_type)))
