"""Defines the all-gather, reduce-scatter and all-reduce that FSDP2 calls in place of its own collectives."""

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


# How many results of `_make_plan` a reduction caches. FSDP2 leaves unused parameters out of its flat input, so the
# layout may change from step to step.
_PLANS_KEPT = 8


class Replacement:
    """
    The base class of the objects that FSDP2 calls in place of its own all-gather, reduce-scatter or all-reduce. They
    count the traffic, and compress it if the settings ask for that.

    Args:
        compression: The codecs (formats such as int8) and statistics that all such objects of the model share.
        params: The parameters, of one `fully_shard` call, that this collective serves.
        infos: For each parameter, the number that seeds its stochastic rounding, and whether it must be sent
            uncompressed.
        native: FSDP2's own collective. It still allocates the buffers, and runs whenever nothing is to be compressed.
    """

    def __init__(self, compression: Compression, params: ParameterGroup, infos: TensorInfos, native: Comm) -> None:
        self.native = native
        self.allocate = native.allocate
        self.send_exact: Callable[..., dist.Work | None] = native
        self._compression = compression
        self._params = params
        self._infos = infos

    @contextmanager
    def _timed(self, waits: list[tuple[Timestamp, Timestamp]]) -> Iterator[None]:
        """
        Returns a context manager that appends the `with` block's start and end time to `waits`, and counts that
        interval in the statistics as time spent on communication.

        Autocast is off inside the block, so that the script's autocast cannot change the dtypes in which compression
        computes.
        """
        device, stats = self._compression.device, self._compression.stats
        start = Timestamp(device)
        with torch.autocast(device.type, enabled=False):
            yield
        waits.append((start, Timestamp(device)))
        stats.add_wait(*waits[-1])


class _Reduction(Replacement):
    """
    The base class of the replacements for FSDP2's reduce-scatter and HSDP's all-reduce, which average the gradients of
    one `fully_shard` call.

    Compression does not spread an inf: as in plain FSDP2, an inf reaches only the ranks that hold that shard.

    Attributes:
        between_replicas: True for HSDP's all-reduce between replicas, and false for the reduce-scatter between shards.
    """

    between_replicas: ClassVar[bool]

    def __init__(self, compression: Compression, params: ParameterGroup, infos: TensorInfos, native: Comm) -> None:
        super().__init__(compression, params, infos, native)
        self._plan = lru_cache(_PLANS_KEPT)(self._make_plan)

    def _make_plan(
        self, parameters: tuple[ShardedParameter, ...], length: int, group: dist.ProcessGroup, codec: Codec
    ) -> tuple[PerTensorCollective, tuple[Segment, ...]]:
        """
        Returns a pair: an object that can average gradients over `group`, compressed by `codec`, and one `Segment` for
        each of `parameters`. A segment says where the parameter's gradient lies in FSDP2's flat input of `length`
        values.
        """
        segments = gradient_segments(parameters, self._infos, 1 if self.between_replicas else group.size(), length)
        return self._compression.for_gradients(group, codec, self.between_replicas), segments

    def _average(self, flat: Tensor, group: dist.ProcessGroup, hook: Codec | None) -> bool:
        """
        Averages the gradients in FSDP2's buffer `flat` over `group` with compression, in place, and returns whether it
        has done so.

        All ranks of `group` must call it. If this object replaces the reduce-scatter, `flat` has one equal part for
        each rank, and only this rank's part gets the average. If this traffic is not to be compressed, or `flat` holds
        no floats, nothing is sent, and the caller must use FSDP2's own collective.

        Args:
            hook: The codec (a format such as int8) that `comm_hook` selects for this backward pass, or `None` for no
                compression.
        """
        compression, params = self._compression, self._params
        codec = compression.codec_for(params, hook, self.between_replicas)
        if codec is None or not (flat.is_floating_point() and len(flat)):
            return False
        collective, segments = self._plan(params.reduced_parameters(), len(flat), group, codec)
        jobs = (collective.all_reduce if self.between_replicas else collective.reduce_scatter)(flat, segments)
        # If HSDP's all-reduce will round these gradients again, the measurement of the error has to know that.
        following = (
            params.replicate_group if not self.between_replicas and compression.may_round(params, True) else None
        )
        transport, replicas = compression.mesh.transport(group), 0 if following is None else following.size()
        # Of two quantizers in a row, only the first checks for lost values. The first rounds very small values to
        # zero, and the second would take those for true zeros.
        earlier = compression.codec_for(params, hook) if self.between_replicas else None
        is_first = codec.loses_small_values and not (earlier and earlier.loses_small_values)
        run_overlapped([compression.sampler.run_and_compare(jobs, transport, flat, segments, replicas, is_first)])
        return True


class AllReduce(_Reduction):
    """
    Replaces HSDP's all-reduce: averages or sums a shard of the gradients over the model's replicas, in place. The
    values are compressed if the settings ask for that, and the traffic is counted.
    """

    between_replicas = True

    def __call__(self, tensor: Tensor, group: dist.ProcessGroup, op: dist.ReduceOp, async_op: bool = False) -> None:
        sync, hook = self._compression.current_sync()
        with self._timed(sync.waits):
            if not (is_done := self._average(tensor, group, hook)):
                self.send_exact(tensor, group, op)
            elif op == dist.ReduceOp.SUM:
                tensor.mul_(group.size())
        self._compression.count_plain(group, all_reduce_bytes(tensor, group.size()), not is_done, is_all_reduce=True)


class ReduceScatter(_Reduction):
    """
    Replaces FSDP2's reduce-scatter: gives each rank the reduced gradients of its own shard of the parameters. The
    values are compressed if the settings ask for that, and the traffic is counted.
    """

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
        sync, hook = compression.current_sync()
        with self._timed(sync.waits):
            if is_done := self._average(input_tensor, group, hook):
                average = input_tensor.view(group.size(), -1)[group.rank()]
                torch.mul(average, self._factor(op, group.size()), out=output_tensor)
            else:
                self.send_exact(output_tensor, input_tensor, group, op)
        # The bytes that plain FSDP2 sends: half of an all-reduce's, except on gloo, which runs a reduce-scatter as an
        # all-reduce.
        plain = all_reduce_bytes(input_tensor, group.size()) / (1 if is_gloo(group, input_tensor.device) else 2)
        compression.count_plain(group, plain, is_sent=not is_done)
        compression.awaits_all_reduce = params.replicate_group is not None and not params.runs_all_reduce
        if (replicas := params.replicate_group) is not None and params.runs_all_reduce and not params.takes_all_reduce:
            compression.count_plain(
                replicas, all_reduce_bytes(output_tensor, replicas.size()), True, is_all_reduce=True
            )
            self._end = sync.waits[-1][1]

    def after_all_reduce(self, gradients: Tensor) -> None:
        """
        Adds the duration of HSDP's all-reduce to the statistics, on a torch that does not let us replace it.

        FSDP2 calls this method after that all-reduce. The time is counted from the end of the reduce-scatter.
        """
        self._compression.stats.add_wait(self._end, Timestamp(self._compression.device))

    def _factor(self, op: dist.ReduceOp, ranks: int) -> float:
        """
        Returns the factor that turns the average over `ranks` ranks into the result that `op` asks for.

        FSDP2 asks for a sum if the gradients are float16, and for a premultiplied sum if the script has set a gradient
        divide factor.
        """
        if op == dist.ReduceOp.AVG:
            return 1
        return ranks if op == dist.ReduceOp.SUM else ranks / self._params.divide_factor


class AllGather(Replacement):
    """
    Replaces FSDP2's all-gather of the weights of one `fully_shard` call, and counts its traffic. Under the option
    `weights=int8`, the weights that can be quantized are gathered in 8 bits during training.

    Only FSDP2's gathered copy is rounded, and never the shards that the optimizer updates. The same shard always
    rounds to the same values, so the backward pass sees the weights that the forward pass saw.
    """

    def __init__(self, compression: Compression, params: ParameterGroup, infos: TensorInfos, native: Comm) -> None:
        super().__init__(compression, params, infos, native)
        # The cached collective and layout. The key says which parameters require gradients, because that decides which
        # weights are rounded.
        self._plans: dict[tuple[bool, ...], tuple[Collective, dict[torch.dtype, tuple[Segment, ...]]]] = {}

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> dist.Work | None:
        compression, params, work = self._compression, self._params, None
        # Weights that FSDP2 has only partly resharded after the forward pass have been rounded already.
        stays_exact = params.is_partly_resharded or any(parameter.gathers_itself for parameter in params.parameters)
        rounds = not stays_exact and compression.may_round(params) and compression.rounding.applies_to(params)
        codec = compression.weight_codec if rounds else None
        with self._timed([]):
            if codec is None:
                work = self.send_exact(output_tensor, input_tensor, group, async_op)
            else:
                self._gather(output_tensor, group, codec)
        compression.count_plain(group, (group.size() - 1) * input_tensor.nbytes, is_sent=codec is None)
        return work

    def _gather(self, flat: Tensor, group: dist.ProcessGroup, codec: Codec) -> None:
        """
        All-gathers weights over `group` into FSDP2's output buffer `flat`, in place, compressed by `codec`. Some
        parameters, such as 1-D ones, stay uncompressed. `flat` has one equal part for each rank, and FSDP2 has already
        put this rank's shards in its part.
        """
        trained = tuple(parameter.requires_grad for parameter in self._params.parameters)
        if trained not in self._plans:
            by_type = weight_segments(self._params.parameters, self._infos, group.size(), flat)
            self._plans = {trained: (self._compression.for_weights(group, codec), by_type)}
        collective, by_type = self._plans[trained]
        run_overlapped(chain(*(collective.all_gather(flat.view(dtype), by_type[dtype]) for dtype in by_type)))
