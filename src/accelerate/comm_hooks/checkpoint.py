"""Carries hook state in the prepared optimizer's state dict, the one seam that every way of saving goes through."""

import warnings
from collections.abc import Mapping

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from .reducers.hook_state import KEY, HookState, decode, encode
from .strategies.base import Strategy
from .strategies.optimizers import parameters_of
from .strategies.registry import Registry, process_registry


def _hooked(optimizer: Optimizer, registry: Registry) -> dict[Strategy, list[Tensor]]:
    """The strategies that run a hook on the optimizer's parameters, each with its share of them."""
    found = registry.models.strategies_of(parameters_of(optimizer)) if registry.models.strategies else {}
    return {strategy: share for strategy, share in found.items() if strategy.settings.has_hook}


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _is_main() -> bool:
    return not _is_distributed() or dist.get_rank() == 0


def save_optimizer(optimizer: Optimizer) -> StateDict:
    """The optimizer's state dict, with that of its models' hooks added."""
    registry, state_dict = process_registry(), optimizer.state_dict()
    states = [*registry.pending_states.get(optimizer, ())]
    states += [strategy.save(share) for strategy, share in _hooked(optimizer, registry).items()]
    return {**state_dict, KEY: encode(states, parameters_of(optimizer))} if states else state_dict


def state_dict_to_write(prepared: Optimizer, writes: bool) -> StateDict | None:
    """
    The state dict for `save_state`. A rank that writes nothing is spared collecting ours, but still calls any other
    optimizer, which may need every rank to.
    """
    registry, optimizer = process_registry(), getattr(prepared, "optimizer", prepared)
    if writes or not (optimizer in registry.shardings or _hooked(optimizer, registry)):
        return prepared.state_dict()
    return None if optimizer in registry.shardings else optimizer.state_dict()


def load_optimizer(optimizer: Optimizer, state_dict: StateDict) -> None:
    """Loads what `save_optimizer` returned, or a plain state dict."""
    registry, states = process_registry(), []
    if isinstance(state_dict, Mapping) and KEY in state_dict:
        states = decode(state_dict[KEY], parameters_of(optimizer))
        state_dict = {key: value for key, value in state_dict.items() if key != KEY}
    optimizer.load_state_dict(state_dict)
    registry.pending_states.pop(optimizer, None)
    for strategy, share in _hooked(optimizer, registry).items():
        _restore(strategy, share, states)
    _keep_or_drop(optimizer, states, registry)


def restore_pending(optimizer: Optimizer, registry: Registry) -> None:
    """Hands state that was loaded early to the models that have been prepared since."""
    if states := registry.pending_states.pop(optimizer, None):
        for strategy, share in _hooked(optimizer, registry).items():
            if _state_for(share, states):
                _restore(strategy, share, states)
        _keep_or_drop(optimizer, states, registry)


def _state_for(share: list[Tensor], states: list[HookState]) -> HookState | None:
    wanted = set(share)
    return next((state for state in states if not wanted.isdisjoint(state.parameters)), None)


def _restore(strategy: Strategy, share: list[Tensor], states: list[HookState]) -> None:
    """Loads the strategy's state, and takes it out of `states`."""
    name, state = strategy.settings.name, _state_for(share, states)
    notes = []
    if state is None:
        if _is_main():
            print(f"This checkpoint has no communication hook state, so that of {name} starts afresh.", flush=True)
        state = HookState(name, strategy.world_size, share)
    else:
        states[:] = [other for other in states if other is not state]
        if state.hook != name:
            notes.append(f"it was saved with {state.hook} and the hook is now {name}, so only what fits is kept")
    notes += strategy.load(state, share)
    if notes and _is_main():
        warnings.warn(f"Resuming the communication hook from a checkpoint: {'; '.join(notes)}.", stacklevel=2)


def _keep_or_drop(optimizer: Optimizer, states: list[HookState], registry: Registry) -> None:
    """Keeps each state whose model may yet be prepared, and warns of the others."""
    for state in states:
        if _is_distributed() and not registry.models.models_of(state.parameters):
            registry.pending_states.setdefault(optimizer, []).append(state)
        elif _is_main():
            message = (
                f"The checkpoint's state of the {state.hook} communication hook is dropped: no such hook runs now."
            )
            warnings.warn(message, stacklevel=2)
