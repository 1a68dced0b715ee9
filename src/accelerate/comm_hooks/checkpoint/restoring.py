"""Hands loaded hook state to the models that it belongs to, and says what does not fit."""

import warnings
from collections.abc import Iterable

import torch.distributed as dist
from torch import Tensor

from ..reducers.hook_state import HookState
from ..strategies.base import ResumableStrategy
from ..strategies.registry import Registry


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_main() -> bool:
    return not is_distributed() or dist.get_rank() == 0


def with_state(parameters: Iterable[Tensor], registry: Registry) -> dict[ResumableStrategy, list[Tensor]]:
    """The strategies whose hook keeps state for `parameters`, each with its share of them."""
    found = registry.models.strategies_of(parameters)
    return {strategy: share for strategy, share in found.items() if strategy.has_state}


def state_for(share: list[Tensor], states: list[HookState]) -> HookState | None:
    wanted = set(share)
    return next((state for state in states if not wanted.isdisjoint(state.parameters)), None)


def restore(strategy: ResumableStrategy, share: list[Tensor], states: list[HookState]) -> None:
    """Loads the strategy's state, and takes it out of `states`."""
    name, state = strategy.settings.name, state_for(share, states)
    notes = []
    if state is None:
        if is_main():
            print(f"This checkpoint has no communication hook state, so that of {name} starts afresh.", flush=True)
        state = HookState(name, strategy.world_size, share)
    else:
        states[:] = [other for other in states if other is not state]
        if state.hook != name:
            notes.append(f"it was saved with {state.hook} and the hook is now {name}, so only what fits is kept")
    notes += strategy.load(state, share)
    if notes and is_main():
        warnings.warn(f"Resuming the communication hook from a checkpoint: {'; '.join(notes)}.", stacklevel=2)


def drop(state: HookState) -> None:
    if is_main() and not state.is_fresh:
        message = f"The communication hook's state is dropped: it was saved with {state.hook}, which does not run now."
        warnings.warn(message, stacklevel=2)
