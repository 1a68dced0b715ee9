"""Steps this rank's shards with the real optimizer, and gathers the new weights."""

from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...collectives.memory_order import flatten, unflatten
from ...config.table import HOOKS
from ...runtime.batched import in_chunks
from ...runtime.clock import Timestamp
from ...runtime.executor import Job, Schedule
from ...runtime.optimizers import parameters_of
from ...runtime.transport import Transport
from .assignment import Assignment
from .gather import Gather, Sharded, bounds_of_one
from .guard import without_guard
from .guarded_gradient import ShardedGradient
from .inner_optimizer import InnerOptimizer
from .optim_internals import bare_step
from .placement import Placement


_CPU_CHUNK_BYTES = 2**22


class _Entry(NamedTuple):
    """
    A parameter in a step.

    Args:
        shard: If it is cut, this rank's part of it.
        sharded: Its values in the order of its placement, unless it is broadcast whole or has no placement.
        is_rounded: Whether its update is gathered in few bits.
        memory: Where and how it lay when these were made, unless they are a copy.
    """

    parameter: Tensor
    placement: Placement | None = None
    shard: Tensor | None = None
    sharded: Sharded | None = None
    is_rounded: bool = False
    memory: tuple | None = None


def _shard_of(gradient: Tensor, placement: Placement, rank: int) -> Tensor:
    if isinstance(gradient, ShardedGradient) and gradient.contents.placement.bounds == placement.bounds:
        if not gradient.is_whole:
            return gradient.shard()
    return placement.shard_of(without_guard(gradient).to_dense(), rank)


def _then_copy_back(job: Job, entries: Sequence[_Entry]) -> Job:
    """A parameter whose layout has changed since `prepare` is gathered in a copy."""
    yield from job
    for parameter, placement, _, sharded, _, memory in entries:
        if memory is None and placement and sharded:
            parameter.copy_(unflatten(sharded.flat.view(parameter.dtype), parameter.shape, placement.order))


class Stepper:
    """Steps this rank's shards a chunk at a time, while the weights of earlier chunks are gathered."""

    def __init__(self, inner: InnerOptimizer, transport: Transport, assignment: Assignment) -> None:
        self._inner, self._transport, self._assignment = inner, transport, assignment
        self._exact = Gather(transport, assignment.settings.option("within_node"))
        self.round_updates(assignment.settings.option("weights"))

    def round_updates(self, weights: str) -> None:
        """Follows this value of the option `weights` from now on. All ranks must call it."""
        settings, self._rounding = self._assignment.settings, None
        if weights != "exact":
            codec = HOOKS[weights].implementation().seeded(settings.option("random_seed"))
            self._rounding = Gather(self._transport, settings.option("within_node"), codec)
        self._entries: dict[int, _Entry] = {}

    def _entry(self, key: int, parameter: Tensor) -> _Entry:
        """Views take the host longer than a device takes to step them, so they are kept while they hold."""
        memory, rank = (parameter.data_ptr(), parameter.stride(), parameter.dtype), self._transport.rank
        if (entry := self._entries.get(id(parameter))) is not None and entry.memory == memory:
            return entry
        self._entries.pop(id(parameter), None)
        if (placement := self._assignment.placements.get(parameter)) is None or not parameter.numel():
            return _Entry(parameter, placement)
        is_rounded = bool(self._rounding) and parameter not in self._assignment.excluded
        flat, bounds = flatten(parameter.detach(), placement.order), placement.bounds
        is_view = flat.data_ptr() == parameter.data_ptr() and flat.is_contiguous()
        if placement.owner is not None:
            if not (is_rounded and is_view):
                return _Entry(parameter, placement)
            bounds = bounds_of_one(len(flat), placement.owner, self._transport.size)
        shard = flat[bounds[rank] : bounds[rank + 1]] if placement.bounds else None
        sharded = Sharded.of(flat, [parameter.shape[each] for each in placement.order], key, bounds, rank)
        entry = _Entry(parameter, placement, shard, sharded, is_rounded, memory if is_view else None)
        if is_view:
            self._entries[id(parameter)] = entry
        return entry

    def _jobs(self, entries: Sequence[_Entry]) -> list[Job]:
        """The jobs that gather `entries`. Call it before they are stepped, and run the jobs after."""
        jobs = []
        for gather, is_rounded in ((self._exact, False), (self._rounding, True)):
            alike = [entry for entry in entries if entry.sharded and entry.is_rounded == is_rounded]
            for chunk in in_chunks(alike, itemgetter(0), _CPU_CHUNK_BYTES):
                assert gather is not None
                sharded = [entry.sharded for entry in chunk if entry.sharded]
                old = torch.cat([each.own for each in sharded]) if is_rounded else None
                jobs.append(
                    _then_copy_back(gather.values(sharded) if old is None else gather.updates(sharded, old), chunk)
                )
        for parameter, placement, _, sharded_one, *_ in entries:
            if placement and placement.owner is not None and sharded_one is None and parameter.numel():
                jobs.append(self._exact.broadcast(parameter.detach(), placement.owner))
        return jobs

    def step_and_gather(self, optimizer: Optimizer) -> list[tuple[Timestamp, Timestamp]]:
        """Steps the parameters, and brings all ranks the new weights. Returns the intervals spent in gathering."""
        numbered = [
            (key, p) for key, p in enumerate(parameters_of(optimizer)) if p.requires_grad or p.grad is not None
        ]
        schedule, device, waits = Schedule(), self._transport.device, []
        # An optimizer that we do not know may count its calls, so it gets one.
        chunks = list(in_chunks(numbered, itemgetter(1), _CPU_CHUNK_BYTES)) if self._assignment.may_cut else [numbered]
        for chunk in chunks:
            jobs = self._jobs(entries := [self._entry(*each) for each in chunk])
            self._step(optimizer, entries)
            start = Timestamp(device)
            for work in chain(*map(schedule.add, jobs), schedule.drain() if chunk is chunks[-1] else ()):
                work.wait()
            waits.append((start, Timestamp(device)))
        return waits

    def step_whole(self, optimizer: Optimizer) -> None:
        self._step(optimizer, list(map(_Entry, parameters_of(optimizer))))

    def _step(self, optimizer: Optimizer, entries: Sequence[_Entry]) -> None:
        """Steps this rank's shards. A parameter without a placement is stepped whole."""
        rank, pairs = self._transport.rank, []
        for parameter, placement, shard, *_ in entries:
            if (gradient := parameter.grad) is not None and (placement is None or placement.is_held_by(rank)):
                if placement is not None and shard is not None:
                    shard.grad = _shard_of(gradient, placement, rank)
                pairs.append((parameter, parameter if shard is None else shard))
        # By identity, since a tensor's hash is a call in Python.
        stand_ins = {id(parameter): stand_in for parameter, stand_in in pairs}
        groups = [
            {**group, "params": [stand_ins[key] for key in map(id, group["params"]) if key in stand_ins]}
            for group in optimizer.param_groups
        ]
        state = {stand_in: own for p, stand_in in pairs if (own := optimizer.state.get(p)) is not None}
        with self._inner.holding(groups, state) as inner:
            # What GradScaler hands to a fused optimizer.
            vars(inner).update({name: getattr(optimizer, name, None) for name in ("grad_scale", "found_inf")})
            try:
                bare_step(inner)
            finally:
                for entry in entries:
                    if entry.shard is not None:
                        entry.shard.grad = None
            optimizer.state.update({p: own for p, stand_in in pairs if (own := inner.state.get(stand_in))})
        for group, stepped in zip(optimizer.param_groups, groups):
            group.update(stepped, params=group["params"])
