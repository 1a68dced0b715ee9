"""
Runs a sharded optimizer's step: an ordinary torch optimizer updates this rank's shards of the parameters, and the
ranks then all-gather the new weights.
"""

from collections.abc import Sequence
from itertools import chain, compress, count
from operator import attrgetter, itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...collectives.memory_order import flatten, unflatten
from ...config.table import HOOKS
from ...runtime.batched import in_chunks
from ...runtime.clock import Timestamp
from ...runtime.executor import Job, Schedule, wait_for_each
from ...runtime.optimizers import parameters_of
from ...runtime.transport import Transport
from .assignment import Assignment
from .gather import Gather, ShardedVector, bounds_for_one_owner
from .guard import without_guard
from .guarded_gradient import ShardedGradient
from .inner_optimizer import InnerOptimizer
from .optim_internals import bare_step
from .placement import Placement


_CPU_CHUNK_BYTES = 2**22


class _Entry(NamedTuple):
    """
    Holds the views through which one parameter is updated and all-gathered in a sharded optimizer's step.

    Args:
        group: The index of the parameter's group in `optimizer.param_groups`.
        placement: How the parameter is divided among the ranks, or `None` if every rank updates all of it and nothing
            is sent.
        shard: This rank's flat slice of the parameter, if the parameter is cut into one slice for each rank.
        sharded: The whole flattened parameter with each rank's bounds, for the all-gather. It is `None` if the
            parameter is broadcast whole or is not sent.
        is_rounded: Whether the parameter's update is sent in 8 or 4 bits, in place of its exact new values.
        is_copy: Whether `sharded` is a copy, because the parameter's memory layout has changed since `prepare`.
    """

    parameter: Tensor
    group: int
    placement: Placement | None = None
    shard: Tensor | None = None
    sharded: ShardedVector | None = None
    is_rounded: bool = False
    is_copy: bool = False


class _Chunk(NamedTuple):
    """
    A batch of parameters that a sharded optimizer steps together. Their new weights are then sent while the next batch
    is stepped.

    Args:
        entries: One record for each parameter, with its views.
        exact: The flattened parameters whose new values are all-gathered exactly. Each inner list has one dtype, and
            is sent together.
        rounded: Likewise, those whose updates are all-gathered in 8 or 4 bits.
        broadcasts: Each parameter that one rank steps whole and broadcasts, with that rank.
    """

    entries: list[_Entry]
    exact: list[list[ShardedVector]]
    rounded: list[list[ShardedVector]]
    broadcasts: list[tuple[Tensor, int]]

    @classmethod
    def of(cls, entries: list[_Entry]) -> "_Chunk":
        """
        Returns a `_Chunk` (a batch of parameters that a sharded optimizer steps together) of the parameters in
        `entries`. They are grouped by how their new weights are sent: all-gathered exactly, all-gathered as quantized
        updates, or broadcast.
        """

        def vectors(is_rounded: bool) -> list[list[ShardedVector]]:
            alike = [entry for entry in entries if entry.sharded and entry.is_rounded == is_rounded]
            runs = in_chunks(alike, itemgetter(0), _CPU_CHUNK_BYTES)
            return [[entry.sharded for entry in run if entry.sharded] for run in runs]

        broadcasts = [
            (parameter, placement.owner)
            for parameter, _, placement, _, sharded, *_ in entries
            if placement and placement.owner is not None and sharded is None and parameter.numel()
        ]
        return cls(entries, vectors(False), vectors(True), broadcasts)


def _shard_of(gradient: Tensor, placement: Placement, rank: int) -> Tensor:
    """
    Returns `rank`'s flat shard of `gradient`, whether the gradient is whole or has been reduce-scattered. `placement`
    says which elements form each rank's shard.
    """
    if isinstance(gradient, ShardedGradient) and gradient.contents.placement.bounds == placement.bounds:
        if not gradient.is_whole:
            return gradient.shard()
    return placement.shard_of(without_guard(gradient).to_dense(), rank)


def _copy_back(chunks: Sequence[_Chunk]) -> None:
    """
    Writes new weights into each parameter in `chunks` (batches of parameters) that a sharded optimizer had to step and
    all-gather in a flat copy, because the parameter's memory layout had changed.
    """
    for parameter, _, placement, _, sharded, _, is_copy in chain(*(chunk.entries for chunk in chunks)):
        if is_copy and placement and sharded:
            parameter.copy_(unflatten(sharded.flat.view(parameter.dtype), parameter.shape, placement.order))


class Stepper:
    """
    Runs a sharded optimizer's step. All ranks must construct it together.

    The parameters are split into chunks (batches of whole parameters), so that arithmetic and communication overlap.
    For each chunk:

    1. If updates are to be quantized, this rank's shards of the weights are copied.
    2. An ordinary torch optimizer steps this rank's shards.
    3. The all-gather of the new weights starts, and goes on while the next chunk is stepped.
    """

    def __init__(self, inner: InnerOptimizer, transport: Transport, assignment: Assignment) -> None:
        self._inner, self._transport, self._assignment = inner, transport, assignment
        self._exact = Gather(transport, assignment.settings.option("within_node"))
        self.round_updates(assignment.settings.option("weights"))

    def round_updates(self, weights: str) -> None:
        """
        Sets what a sharded optimizer's later steps all-gather. With `weights="exact"`, they send the new weights. With
        "int8" or "int4", they send each step's change of the weights, quantized to that format. All ranks must call
        it.
        """
        settings, self._rounding = self._assignment.settings, None
        if weights != "exact":
            codec = HOOKS[weights].implementation().seeded(settings.option("random_seed"))
            self._rounding = Gather(self._transport, settings.option("within_node"), codec)
        self._chunks: list[_Chunk] = []
        self._planned_for: object = None

    def _plan(self, optimizer: Optimizer) -> list[_Chunk]:
        """
        Returns the parameters of `optimizer` that require or have a gradient, split into chunks. A chunk is a batch of
        parameters that is stepped together, and then all-gathered while the next one is stepped.

        Making a view of a shard takes the CPU longer than a GPU takes to step that shard. So the chunks and their
        views are cached for as long as the same parameters are trained and lie in the same memory.
        """
        parameters, sizes = parameters_of(optimizer), [len(group["params"]) for group in optimizer.param_groups]
        is_stepped = [each.requires_grad or each.grad is not None for each in parameters]
        memory = [list(map(read, parameters)) for read in (id, Tensor.data_ptr, Tensor.stride, attrgetter("dtype"))]
        if (situation := (sizes, is_stepped, memory, len(self._assignment.placements))) != self._planned_for:
            # The old views must not keep memory alive that the parameters have left.
            self._chunks = []
            groups = [index for index, size in enumerate(sizes) for _ in range(size)]
            entries = [self._entry(key, parameters[key], groups[key]) for key in compress(count(), is_stepped)]
            # An optimizer that is not known to be elementwise may count the calls of `step`, so it gets one chunk.
            runs = (
                in_chunks(entries, itemgetter(0), _CPU_CHUNK_BYTES) if self._assignment.is_elementwise else [entries]
            )
            self._chunks = list(map(_Chunk.of, runs))
            self._planned_for = None if any(entry.is_copy for entry in entries) else situation
        return self._chunks

    def _entry(self, key: int, parameter: Tensor, group: int) -> _Entry:
        """
        Returns the views of `parameter` through which a sharded optimizer updates this rank's shard and all-gathers
        the result. A parameter that is empty, unsharded or broadcast whole gets no views. `key` is the parameter's
        index in the optimizer, and seeds its stochastic rounding. `group` is its group's index in `param_groups`.
        """
        if (placement := self._assignment.placements.get(parameter)) is None or not parameter.numel():
            return _Entry(parameter, group, placement)
        rank, is_rounded = self._transport.rank, bool(self._rounding) and parameter not in self._assignment.excluded
        flat, bounds = flatten(parameter.detach(), placement.order), placement.bounds
        is_view = flat.data_ptr() == parameter.data_ptr() and flat.is_contiguous()
        if placement.owner is not None:
            if not (is_rounded and is_view):
                return _Entry(parameter, group, placement)
            bounds = bounds_for_one_owner(len(flat), placement.owner, self._transport.size)
        shard = flat[bounds[rank] : bounds[rank + 1]] if placement.bounds else None
        sharded = ShardedVector.of(flat, [parameter.shape[each] for each in placement.order], key, bounds, rank)
        return _Entry(parameter, group, placement, shard, sharded, is_rounded, not is_view)

    def _jobs(self, chunk: _Chunk) -> list[Job]:
        """
        Returns jobs (generators of collectives) that send all ranks the new weights of `chunk`, a batch of parameters
        that a sharded optimizer steps together.

        Call this method before the chunk is stepped, since it copies the old weights if updates are quantized. Run the
        jobs after the step.
        """
        jobs = list(map(self._exact.values, chunk.exact))
        for vectors in chunk.rounded:
            assert self._rounding is not None
            jobs.append(self._rounding.updates(vectors, old=torch.cat([each.own for each in vectors])))
        return jobs + [self._exact.broadcast(parameter.detach(), owner) for parameter, owner in chunk.broadcasts]

    def step_and_gather(self, optimizer: Optimizer) -> list[tuple[Timestamp, Timestamp]]:
        """
        Updates this rank's shards of the parameters of `optimizer`, and all-gathers the new weights. All ranks must
        call it, and then have the same weights.

        Returns the start and end of each interval that was spent on gathering, for the statistics.
        """
        chunks, schedule, device, waits = self._plan(optimizer), Schedule(), self._transport.device, []
        for chunk in chunks:
            jobs = self._jobs(chunk)
            self._step(optimizer, chunk.entries)
            start = Timestamp(device)
            wait_for_each(chain(*map(schedule.add, jobs), schedule.drain() if chunk is chunks[-1] else ()))
            waits.append((start, Timestamp(device)))
        # `_plan` caches no plan in which some weights are copies. Those copies must be written back.
        if self._planned_for is None:
            _copy_back(chunks)
            self._chunks = []
        return waits

    def step_whole(self, optimizer: Optimizer) -> None:
        """Steps every parameter whole and sends nothing, as an unsharded optimizer does."""
        groups = enumerate(optimizer.param_groups)
        self._step(optimizer, [_Entry(parameter, index) for index, group in groups for parameter in group["params"]])

    def _step(self, optimizer: Optimizer, entries: Sequence[_Entry]) -> None:
        """
        Runs one step of the internal torch optimizer that does the arithmetic for the sharded `optimizer`. The step
        covers this rank's part of the parameters in `entries` that have a gradient, and sends nothing.

        A parameter that is cut into shards is represented by this rank's shard, a flat tensor that gets the matching
        shard of the gradient as its `.grad`. Any other parameter is stepped whole, unless only another rank holds its
        state.
        """
        rank, pairs = self._transport.rank, []
        groups = [{**group, "params": []} for group in optimizer.param_groups]
        for parameter, group, placement, shard, _, _, _ in entries:
            if (gradient := parameter.grad) is not None and (placement is None or placement.is_held_by(rank)):
                if placement is not None and shard is not None:
                    shard.grad = _shard_of(gradient, placement, rank)
                groups[group]["params"].append(stand_in := parameter if shard is None else shard)
                pairs.append((parameter, stand_in))
        state = {stand_in: own for p, stand_in in pairs if (own := optimizer.state.get(p)) is not None}
        with self._inner.holding(groups, state) as inner:
            # `GradScaler` sets these two attributes on the script's optimizer, for a fused optimizer to read.
            vars(inner).update({name: getattr(optimizer, name, None) for name in ("grad_scale", "found_inf")})
            try:
                bare_step(inner)
            finally:
                for entry in entries:
                    if entry.shard is not None:
                        entry.shard.grad = None
            optimizer.state.update({p: own for p, stand_in in pairs if (own := inner.state.get(stand_in))})
        for group_of_user, stepped in zip(optimizer.param_groups, groups):
            group_of_user.update(stepped, params=group_of_user["params"])
