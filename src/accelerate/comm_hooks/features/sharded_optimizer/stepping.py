"""Steps this rank's shards with the real optimizer, and gathers the new weights."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from ...collectives.memory_order import flatten, unflatten
from ...runtime.executor import Job
from ...runtime.optimizers import parameters_of
from ...runtime.transport import Transport
from .assignment import Assignment
from .gather import ExactGather, Sharded
from .guard import without_guard
from .guarded_gradient import ShardedGradient
from .inner_optimizer import InnerOptimizer
from .optim_internals import bare_step
from .placement import Placement


_CPU_CHUNK_BYTES, _DEVICE_CHUNK_BYTES = 2**22, 2**26


def _in_chunks(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Lists of one type and device, small enough that one is on the wire while the next is stepped."""
    chunk: list[Tensor] = []
    size = 0
    for parameter in parameters:
        full = size >= (_CPU_CHUNK_BYTES if parameter.is_cpu else _DEVICE_CHUNK_BYTES)
        if chunk and (full or (parameter.dtype, parameter.device) != (chunk[0].dtype, chunk[0].device)):
            yield chunk
            chunk, size = [], 0
        chunk.append(parameter)
        size += parameter.nbytes
    if chunk:
        yield chunk


class _Entry(NamedTuple):
    """
    A parameter in a step.

    Args:
        flat, shard: If it is cut, its values in the order of its placement, and this rank's part of them.
        memory: Where and how it lay when these were made, unless they are a copy.
    """

    parameter: Tensor
    placement: Placement | None = None
    flat: Tensor | None = None
    shard: Tensor | None = None
    memory: tuple | None = None


def _shard_of(gradient: Tensor, placement: Placement, rank: int) -> Tensor:
    if isinstance(gradient, ShardedGradient) and gradient.contents.placement.bounds == placement.bounds:
        if not gradient.is_whole:
            return gradient.shard()
    return placement.shard_of(without_guard(gradient).to_dense(), rank)


def _copy_back(entries: Sequence[_Entry]) -> None:
    """A parameter whose layout has changed since `prepare` was stepped in a copy."""
    for parameter, placement, flat, _, memory in entries:
        if memory is None and placement and flat is not None:
            parameter.copy_(unflatten(flat, parameter.shape, placement.order))


class Stepper:
    """Steps this rank's shards a chunk at a time, while the weights of earlier chunks are gathered."""

    def __init__(self, inner: InnerOptimizer, transport: Transport, within_node: str) -> None:
        self._inner = inner
        self._rank = transport.rank
        self._gather = ExactGather(transport, within_node)
        self._entries: dict[int, _Entry] = {}

    def _entry(self, parameter: Tensor, assignment: Assignment) -> _Entry:
        """Views take the host longer than a device takes to step them, so they are kept while they hold."""
        memory = parameter.data_ptr(), parameter.stride(), parameter.dtype
        if (entry := self._entries.get(id(parameter))) is not None and entry.memory == memory:
            return entry
        self._entries.pop(id(parameter), None)
        if (placement := assignment.placements.get(parameter)) is None or not placement.bounds:
            return _Entry(parameter, placement)
        flat = flatten(parameter.detach(), placement.order)
        entry = _Entry(
            parameter, placement, flat, flat[placement.bounds[self._rank] : placement.bounds[self._rank + 1]]
        )
        if flat.data_ptr() == parameter.data_ptr():
            self._entries[id(parameter)] = entry = entry._replace(memory=memory)
        return entry

    def step_and_gather(self, optimizer: Optimizer, assignment: Assignment) -> Iterator[Job]:
        """Steps a chunk of the parameters at a time, and yields the jobs that bring all ranks its weights."""
        parameters = [p for p in parameters_of(optimizer) if p.requires_grad or p.grad is not None]
        # An optimizer that we do not know may count its calls, so it gets one.
        for chunk in _in_chunks(parameters) if assignment.may_cut else [parameters]:
            entries = [self._entry(parameter, assignment) for parameter in chunk]
            self._step(optimizer, entries)
            sharded = [
                Sharded(flat, placement.bounds, shard)
                for _, placement, flat, shard, _ in entries
                if placement and flat is not None and shard is not None
            ]
            if sharded:
                yield from self._gather.gather(sharded, then=partial(_copy_back, entries))
            for parameter, placement, *_ in entries:
                if placement and placement.owner is not None and parameter.numel():
                    yield from self._gather.broadcast(parameter.detach(), placement.owner)

    def step_whole(self, optimizer: Optimizer) -> None:
        self._step(optimizer, list(map(_Entry, parameters_of(optimizer))))

    def _step(self, optimizer: Optimizer, entries: Sequence[_Entry]) -> None:
        """Steps this rank's shards. A parameter without a placement is stepped whole."""
        rank, pairs = self._rank, []
        for parameter, placement, _, shard, _ in entries:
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
