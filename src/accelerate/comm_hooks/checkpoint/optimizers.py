"""Carries hook state in the prepared optimizer's state dict, the seam that most ways of saving go through."""

from collections.abc import Mapping

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from ..reducers.hook_state import KEY, HookState, decode, encode
from ..strategies.base import ResumableStrategy
from ..strategies.optimizers import parameters_of
from ..strategies.registry import Registry, process_registry
from .omissions import SkippedByDCP, carrying, is_left_out_by_dcp, warn_if_uncarried
from .restoring import drop, is_distributed, restore, state_for, with_state


def _with_state(optimizer: Optimizer, registry: Registry) -> dict[ResumableStrategy, list[Tensor]]:
    return with_state(parameters_of(optimizer), registry) if registry.models.strategies else {}


def save_optimizer(optimizer: Optimizer) -> StateDict:
    """The optimizer's state dict, with that of its models' hooks added."""
    registry = process_registry()
    warn_if_uncarried(optimizer, registry)
    with carrying():
        state_dict = optimizer.state_dict()
    strategies, states = _with_state(optimizer, registry), registry.pending_states.get(optimizer, [])
    if not (strategies or states) or is_left_out_by_dcp():
        return state_dict
    states = [*states, *(strategy.save(share) for strategy, share in strategies.items())]
    return {**state_dict, KEY: SkippedByDCP(encode(states, parameters_of(optimizer)))}


def load_optimizer(optimizer: Optimizer, state_dict: StateDict) -> None:
    """Loads what `save_optimizer` returned, or a plain state dict."""
    registry, states = process_registry(), []
    if isinstance(state_dict, Mapping) and KEY in state_dict:
        if not getattr(state_dict[KEY], "was_skipped", False):
            states = decode(state_dict[KEY], parameters_of(optimizer))
        state_dict = {key: value for key, value in state_dict.items() if key != KEY}
    optimizer.load_state_dict(state_dict)
    registry.pending_states.pop(optimizer, None)
    for strategy, share in _with_state(optimizer, registry).items():
        restore(strategy, share, states)
    _keep_or_drop(optimizer, states, registry)


def restore_pending(optimizer: Optimizer, registry: Registry) -> None:
    """Hands state that was loaded early to the models that have been prepared since."""
    if states := registry.pending_states.pop(optimizer, None):
        for strategy, share in _with_state(optimizer, registry).items():
            if state_for(share, states):
                restore(strategy, share, states)
        _keep_or_drop(optimizer, states, registry)


def _keep_or_drop(optimizer: Optimizer, states: list[HookState], registry: Registry) -> None:
    """Keeps each state whose model may yet be prepared, and warns of the others."""
    for state in states:
        if is_distributed() and not state.is_fresh and not registry.models.models_of(state.parameters):
            registry.pending_states.setdefault(optimizer, []).append(state)
        else:
            drop(state)
