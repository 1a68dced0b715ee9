"""Carries hook state in the prepared optimizer's state dict, the seam that most ways of saving go through."""

from collections.abc import Mapping

import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from ..averaging.hook_state import KEY, HookState, decode, encode, state_for
from ..preparation.registry import process_registry
from ..runtime.optimizers import parameters_of
from .omissions import SkippedByDCP, carrying, is_left_out_by_dcp, warn_if_uncarried


def save_optimizer(optimizer: Optimizer) -> StateDict:
    """The optimizer's state dict, with that of its models' hooks added."""
    registry = process_registry()
    warn_if_uncarried(optimizer)
    with carrying():
        state_dict = optimizer.state_dict()
    handles, states = registry.with_state(parameters_of(optimizer)), registry.pending_states.get(optimizer, [])
    if not (handles or states) or is_left_out_by_dcp():
        return state_dict
    states = [*states, *(handle.save(own) for handle, own in handles.items())]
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
    for handle, own in registry.with_state(parameters_of(optimizer)).items():
        handle.restore(own, states)
    _keep_or_drop(optimizer, states)


def restore_pending(optimizer: Optimizer) -> None:
    """Hands state that was loaded early to the models that have been prepared since."""
    if states := process_registry().pending_states.pop(optimizer, None):
        for handle, own in process_registry().with_state(parameters_of(optimizer)).items():
            if state_for(own, states):
                handle.restore(own, states)
        _keep_or_drop(optimizer, states)


def _keep_or_drop(optimizer: Optimizer, states: list[HookState]) -> None:
    """Keeps each state whose model may yet be prepared, and warns of the others."""
    registry = process_registry()
    for state in states:
        is_distributed = dist.is_initialized() and dist.get_world_size() > 1
        if is_distributed and not state.is_fresh and not registry.owners(state.parameters):
            registry.pending_states.setdefault(optimizer, []).append(state)
        else:
            state.warn_of_dropping()
