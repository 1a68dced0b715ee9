"""Steps this rank's shards with the real optimizer, and gathers the new weights."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from torch import Tensor
from torch.optim import Optimizer

from ...collectives.memory_order import flatten, unflatten
from ...runtime.executor import Job
from ...runtime.optimizers import parameters_of
from ...runtime.transport import Transport
from .assignment import Assignment
from .gather import ExactGather
from .guard import without_guard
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


def _copy_back(flats: Mapping[Tensor, Tensor], placements: Mapping[Tensor, Placement]) -> None:
    """A parameter whose layout has changed since `prepare` was stepped in a copy."""
    for parameter, flat in flats.items():
        if flat.data_ptr() != parameter.data_ptr():
            parameter.copy_(unflatten(flat, parameter.shape, placements[parameter].order))


class Stepper:
    """Steps this rank's shards a chunk at a time, while the weights of earlier chunks are gathered."""

    def __init__(self, inner: InnerOptimizer, transport: Transport, within_node: str) -> None:
        self._inner = inner
        self._rank = transport.rank
        self._gather = ExactGather(transport, within_node)

    def step_and_gather(self, optimizer: Optimizer, assignment: Assignment) -> Iterator[Job]:
        """Steps a chunk of the parameters at a time, and yields the jobs that bring all ranks its weights."""
        parameters = [p for p in parameters_of(optimizer) if p.requires_grad or p.grad is not None]
        # An optimizer that we do not know may count its calls, so it gets one.
        for chunk in _in_chunks(parameters) if assignment.may_cut else [parameters]:
            placements = {p: assignment.placements[p] for p in chunk if p in assignment.placements}
            flats = {p: flatten(p.detach(), place.order) for p, place in placements.items() if place.bounds}
            self.step(optimizer, chunk, placements, flats)
            if flats:
                sharded = [(flat, placements[p].bounds) for p, flat in flats.items()]
                yield from self._gather.gather(sharded, then=partial(_copy_back, flats, placements))
            for parameter, placement in placements.items():
                if placement.owner is not None and parameter.numel():
                    yield from self._gather.broadcast(parameter.detach(), placement.owner)

    def step(
        self,
        optimizer: Optimizer,
        parameters: list[Tensor],
        placements: Mapping[Tensor, Placement],
        flats: Mapping[Tensor, Tensor],
    ) -> None:
        """
        Steps this rank's shards of `parameters`. One without a placement is stepped whole.

        Args:
            flats: The values of those that are cut, in the order of their placements.
        """
        rank = self._rank
        stand_ins = {}
        for parameter in parameters:
            placement = placements.get(parameter)
            if parameter.grad is not None and (placement is None or placement.is_held_by(rank)):
                stand_ins[parameter] = parameter
                if placement is not None and placement.bounds:
                    stand_ins[parameter] = flats[parameter][placement.bounds[rank] : placement.bounds[rank + 1]]
                    stand_ins[parameter].grad = placement.shard_of(without_guard(parameter.grad).to_dense(), rank)
        groups = [
            {**group, "params": [stand_ins[p] for p in group["params"] if p in stand_ins]}
            for group in optimizer.param_groups
        ]
        state = {stand_ins[p]: optimizer.state[p] for p in stand_ins if p in optimizer.state}
        with self._inner.holding(groups, state) as inner:
            # What GradScaler hands to a fused optimizer.
            vars(inner).update({name: getattr(optimizer, name, None) for name in ("grad_scale", "found_inf")})
            bare_step(inner)
            optimizer.state.update({p: inner.state[s] for p, s in stand_ins.items() if inner.state.get(s)})
        for group, stepped in zip(optimizer.param_groups, groups):
            group.update(stepped, params=group["params"])
