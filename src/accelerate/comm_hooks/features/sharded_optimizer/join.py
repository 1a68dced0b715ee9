"""Lets the ranks of a sharded optimizer take different numbers of steps, as under `join_uneven_inputs`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ...runtime.state_server import broadcast_data
from ...runtime.transport import Transport
from .state import ShardedState


@contextmanager
def unsharded(
    optimizer: Optimizer, state: ShardedState, transport: Transport, device: torch.device, steps: Callable[[], int]
) -> Iterator[None]:
    """
    Gives every rank the whole state within the block. As DDP does with the weights, it then keeps the state and
    learning rates of the last rank to finish.

    Args:
        steps: Counts this rank's steps.
    """
    state_dict, before = state.as_unsharded(optimizer), steps()
    state.is_whole = True
    state.load(optimizer, state_dict)
    yield
    last = torch.tensor([(steps() - before) * transport.size + transport.rank], device=device)
    transport.all_reduce(last, dist.ReduceOp.MAX).wait()
    own = state.as_unsharded(optimizer)
    rates = [{k: v for k, v in group.items() if type(v) in (float, torch.Tensor)} for group in own["param_groups"]]
    kept, rates = broadcast_data((own["state"], rates), int(last) % transport.size, transport.group, device)
    groups = [group | theirs for group, theirs in zip(own["param_groups"], rates)]
    state.is_whole = False
    state.load(optimizer, {**own, "state": kept, "param_groups": groups})
