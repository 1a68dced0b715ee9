"""Steps this rank's shards with the real optimizer, and gathers the new weights."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from ...collectives.gather import ExactGather
from ...runtime.executor import Job
from ...runtime.torch_internals import bare_step
from ...runtime.transport import Transport
from ..optimizers import parameters_of
from .assignment import Assignment
from .placement import Placement
from .state_shards import ParameterState


_CHUNK_BYTES = {"cpu": 2**22}
_DEVICE_CHUNK_BYTES = 2**26


def _in_chunks(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Lists of one type and device, small enough that one is on the wire while the next is stepped."""
    chunk: list[Tensor] = []
    size = 0
    for parameter in parameters:
        full = size >= _CHUNK_BYTES.get(parameter.device.type, _DEVICE_CHUNK_BYTES)
        if chunk and (full or (parameter.dtype, parameter.device) != (chunk[0].dtype, chunk[0].device)):
            yield chunk
            chunk, size = [], 0
        chunk.append(parameter)
        size += parameter.nbytes
    if chunk:
        yield chunk


class Stepper:
    """
    Steps this rank's shards, with a second optimizer of the user's class that is lent the groups and state.

    Args:
        inner: That second optimizer. It has none of the user's hooks.
    """

    def __init__(self, inner: Optimizer, transport: Transport, within_node: str) -> None:
        self._inner = inner
        self._rank = transport.rank
        self._gather = ExactGather(transport, within_node)

    def lend(self, groups: list[dict], state: Mapping[Tensor, ParameterState]) -> Optimizer:
        """The inner optimizer, holding `groups` and `state`."""
        self._inner.param_groups, self._inner.state = groups, defaultdict(dict, state)
        return self._inner

    def clear(self) -> None:
        """Takes back what was lent, so that it can be freed."""
        self.lend([], {})

    def step_and_gather(self, optimizer: Optimizer, assignment: Assignment) -> Iterator[Job]:
        """Steps a chunk of the parameters at a time, and yields the jobs that bring all ranks its weights."""
        parameters = [p for p in parameters_of(optimizer) if p.requires_grad or p.grad is not None]
        # An optimizer that we do not know may count its calls, so it gets one.
        for chunk in _in_chunks(parameters) if assignment.may_cut else [parameters]:
            placements = {p: assignment.placements[p] for p in chunk if p in assignment.placements}
            self.step(optimizer, chunk, placements)
            if sharded := [
                (parameter.detach().permute(placement.order).view(-1), placement.bounds)
                for parameter, placement in placements.items()
                if placement.owner is None
            ]:
                yield self._gather.gather_shards(sharded)
            for parameter, placement in placements.items():
                if placement.owner is not None and parameter.numel():
                    yield self._gather.broadcast(parameter.detach(), placement.owner)

    def step(self, optimizer: Optimizer, parameters: list[Tensor], placements: Mapping[Tensor, Placement]) -> None:
        """Steps this rank's part of `parameters`. One without a placement is stepped whole."""
        rank = self._rank
        stand_ins = {}
        for parameter in parameters:
            placement = placements.get(parameter)
            if parameter.grad is not None and (placement is None or placement.is_held_by(rank)):
                stand_ins[parameter] = parameter
                if placement is not None and placement.owner is None:
                    stand_ins[parameter] = placement.shard_of(parameter, rank)
                    stand_ins[parameter].grad = placement.shard_of(parameter.grad.to_dense(), rank)
        groups = [
            {**group, "params": [stand_ins[p] for p in group["params"] if p in stand_ins]}
            for group in optimizer.param_groups
        ]
        inner = self.lend(groups, {stand_ins[p]: optimizer.state[p] for p in stand_ins if p in optimizer.state})
        # What GradScaler hands to a fused optimizer.
        vars(inner).update({name: getattr(optimizer, name, None) for name in ("grad_scale", "found_inf")})
        bare_step(inner)
        optimizer.state.update({p: inner.state[s] for p, s in stand_ins.items() if inner.state.get(s)})
        for group, stepped in zip(optimizer.param_groups, groups):
            group.update(stepped, params=group["params"])
        self.clear()
