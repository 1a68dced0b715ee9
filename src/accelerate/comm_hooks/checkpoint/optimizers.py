"""
Adds hook state to the prepared optimizer's state dict, and restores it from there.

Hook state is what a communication hook keeps between steps, such as PowerSGD's error feedback. Nearly every training
loop saves the optimizer's state dict, so hook state is saved with no change to the script.
"""

from collections.abc import Mapping

import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from ..averaging.hook_state import KEY, HookState, decode, encode, state_for
from ..preparation.registry import process_registry
from ..runtime.optimizers import parameters_of
from .omissions import SkippedByDCP, is_left_out_by_dcp, suppress_omission_warnings, warn_if_state_has_no_optimizer


def save_optimizer(optimizer: Optimizer) -> StateDict:
    """
    Returns the optimizer's state dict, with the hook state of its parameters added under the key `ddp_comm_state`.

    Hook state is what a communication hook keeps between steps, such as PowerSGD's error feedback. One rank may call
    this function alone. The key is left out if there is no such state for these parameters. It is also left out, with
    a warning, if the caller is `torch.distributed.checkpoint`.
    """
    registry = process_registry()
    warn_if_state_has_no_optimizer(optimizer)
    with suppress_omission_warnings():
        state_dict = optimizer.state_dict()
    handles, states = registry.with_state(parameters_of(optimizer)), registry.pending_states.get(optimizer, [])
    if not (handles or states) or is_left_out_by_dcp():
        return state_dict
    states = [*states, *(handle.save(own) for handle, own in handles.items())]
    return {**state_dict, KEY: SkippedByDCP(encode(states, parameters_of(optimizer)))}


def load_optimizer(optimizer: Optimizer, state_dict: StateDict) -> None:
    """
    Loads `state_dict` into the optimizer, and restores the state of the communication hooks of its parameters.

    Every rank must call this function. The hooks' state, such as error feedback, is under the key `ddp_comm_state`,
    which `save_optimizer` adds. Without that key the hooks start afresh. State for a model that has not been prepared
    yet is kept until `Accelerator.prepare` gets that model. State that no hook can use is dropped with a warning.
    """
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
    """
    Restores hook state that was loaded with `optimizer` before its model was prepared, if the model now has a hook.

    Hook state is what a communication hook keeps between steps, such as PowerSGD's error feedback. Does nothing if no
    such state is waiting. State whose model is still not prepared keeps waiting, and state that no hook can use is
    dropped with a warning.

    `Accelerator.prepare` calls this function after it has prepared a DDP model or an optimizer.
    """
    if states := process_registry().pending_states.pop(optimizer, None):
        for handle, own in process_registry().with_state(parameters_of(optimizer)).items():
            if state_for(own, states):
                handle.restore(own, states)
        _keep_or_drop(optimizer, states)


def _keep_or_drop(optimizer: Optimizer, states: list[HookState]) -> None:
    """
    Keeps or drops each of `states`, the saved hook states that were loaded with `optimizer` and that no hook has
    taken.

    A state is kept for a later `Accelerator.prepare` if it is not empty, several ranks are running, and its model has
    not been prepared yet. Any other state is dropped, with a warning on rank 0 unless the state is empty.
    """
    registry = process_registry()
    for state in states:
        is_distributed = dist.is_initialized() and dist.get_world_size() > 1
        if is_distributed and not state.is_fresh and not registry.owners(state.parameters):
            registry.pending_states.setdefault(optimizer, []).append(state)
        else:
            state.warn_of_dropping()
