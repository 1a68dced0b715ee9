"""The collectives that take the place of one parameter group's own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from ...averaging.codec_policy import PerTensorCollective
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


class _Reduction(Replacement):
    """Averages a parameter group's gradients. As in plain FSDP2, an inf reaches only those that hold its shard."""

    between_replicas: ClassVar[bool]

    def __init__(self, compression: Compression, params: ParameterGroup, infos: TensorInfos, native: Comm) -> None:
        super().__init__(compression, params, infos, native)
        self._plan = lru_cache(_PLANS_KEPT)(self._make_plan)

    def _make_plan(
        self, parameters: tuple[ShardedParameter, ...], length: int, group: dist.ProcessGroup, codec: Codec
    ) -> tuple[PerTensorCollective, tuple[Segment, ...]]:
        segments = gradient_segments(parameters, self._infos, 1 if self.between_replicas else group.size(), length)
        return self._compression.for_gradients(group, codec, self.between_replicas), segments

    def _average(self, flat: Tensor, group: dist.ProcessGroup, hook: Codec | None) -> bool:
        """Returns whether it has averaged `flat`. If not, that is to travel exact."""
        compression, params = self._compression, self._params
        codec = compression.codec_for(params, hook, self.between_replicas)
        if codec is None or not (flat.is_floating_point() and len(flat)):
            return False
        collective, segments = self._plan(params.reduced_parameters(), len(flat), group, codec)
        jobs = (collective.all_reduce if self.between_replicas else collective.reduce_scatter)(flat, segments)
        following = (
            params.replicate_group if not self.between_replicas and compression.may_round(params, True) else None
        )
        transport, replicas = compression.mesh.transport(group), 0 if following is None else following.size()
        # The first quantizer turns starved values into zeros, and a second one would take those for true zeros.
        earlier = compression.codec_for(params, hook) if self.between_replicas else None
        is_first = codec.can_starve and not (earlier and earlier.can_starve)
        run_overlapped([compression.sampler.checking(jobs, transport, flat, segments, replicas, is_first)])
        return True


class AllReduce(_Reduction):
    """Averages or sums the shards of HSDP's replicas, in place."""

    between_replicas = True

    def __call__(self, tensor: Tensor, group: dist.ProcessGroup, op: dist.ReduceOp, async_op: bool = False) -> None:
        sync, hook = self._compression.join_sync()
        with self._waiting(sync.waits):
            if not (is_done := self._average(tensor, group, hook)):
                self.send_exact(tensor, group, op)
            elif op == dist.ReduceOp.SUM:
                tensor.mul_(group.size())
        self._compression.count_plain(group, all_reduce_bytes(tensor, group.size()), not is_done, is_all_reduce=True)


class ReduceScatter(_Reduction):
    between_replicas = False

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: dist.ReduceOp,
        async_op: bool = False,
    ) -> None:
        compression, params = self._compression, self._params
        sync, hook = compression.join_sync()
        with self._waiting(sync.waits):
            if is_done := self._average(input_tensor, group, hook):
                average = input_tensor.view(group.size(), -1)[group.rank()]
                torch.mul(average, self._factor(op, group.size()), out=output_tensor)
            else:
                self.send_exact(output_tensor, input_tensor, group, op)
        # gloo has no reduce-scatter, and all-reduces instead.
        plain = all_reduce_bytes(input_tensor, group.size()) / (1 if is_gloo(group, input_tensor.device) else 2)
        compression.count_plain(group, plain, is_sent=not is_done)
        compression.awaits_all_reduce = params.replicate_group is not None and not params.all_reduces
        if (replicas := params.replicate_group) is not None and params.all_reduces and not params.takes_all_reduce:
            compression.count_plain(
                replicas, all_reduce_bytes(output_tensor, replicas.size()), True, is_all_reduce=True
            )
            self._end = sync.waits[-1][1]

    def after_all_reduce(self, gradients: Tensor) -> None:
        """Counts the time of HSDP's all-reduce, on a torch that does not let it be replaced."""
        self._compression.stats.add_wait(self._end, Timestamp(self._compression.device))

    def _factor(self, op: dist.ReduceOp, ranks: int) -> float:
        """What turns the average into the result of `op`. FSDP2 sums float16, and premultiplies by a user's factor."""
        if op == dist.ReduceOp.AVG:
            return 1
        return ranks if op == dist.ReduceOp.SUM else ranks / self._params.divide_factor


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
        rounds = not stays_exact and compression.may_round(params) and compression.rounding.applies_to(params)
        codec = compression.weight_codec if rounds else None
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
            self._plans = {trained: (self._compression.for_weights(group, codec), by_type)}
        collective, by_type = self._plans[trained]
        run_overlapped(chain(*(collective.all_gather(flat.view(dtype), by_type[dtype]) for dtype in by_type)))
