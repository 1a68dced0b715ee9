"""Carries hook state in the prepared optimizer's state dict, the one seam that every way of saving goes through."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor

from .hook_state import KEY, HookState, decode, encode
from .registry import REPLICAS, SHARDERS, attachments_of, parameters_of, replicas_of


if TYPE_CHECKING:
    from .attachment import Attachment


# State that was loaded before its model was prepared.
_PENDING: WeakKeyDictionary[Any, list[HookState]] = WeakKeyDictionary()


def _hooked(optimizer: Any) -> "dict[Attachment, list[Tensor]]":
    found = attachments_of(parameters_of(optimizer)) if any(REPLICAS.values()) else {}
    return {attachment: share for attachment, share in found.items() if attachment.settings.has_hook}


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _is_main() -> bool:
    return not _is_distributed() or dist.get_rank() == 0


def save_optimizer(optimizer: Any) -> dict[str, Any]:
    state_dict = optimizer.state_dict()
    states = list(_PENDING.get(optimizer, ()))
    for attachment, share in _hooked(optimizer).items():
        states.append(HookState(attachment.settings.name, attachment.world_size, share))
        attachment.reducer.save(states[-1], attachment.slots_of(share))
    return {**state_dict, KEY: encode(states, parameters_of(optimizer))} if states else state_dict


def state_dict_to_write(prepared: Any, writes: bool) -> dict[str, Any] | None:
    """Spares a rank that writes nothing from collecting. Others' optimizers may need every rank to make the call."""
    optimizer = getattr(prepared, "optimizer", prepared)
    if writes or not (optimizer in SHARDERS or _hooked(optimizer)):
        return prepared.state_dict()
    return None if optimizer in SHARDERS else optimizer.state_dict()


def load_optimizer(optimizer: Any, state_dict: Any) -> None:
    states = []
    if isinstance(state_dict, Mapping) and KEY in state_dict:
        states = decode(state_dict[KEY], parameters_of(optimizer))
        state_dict = {key: value for key, value in state_dict.items() if key != KEY}
    optimizer.load_state_dict(state_dict)
    _PENDING.pop(optimizer, None)
    for attachment, share in _hooked(optimizer).items():
        _restore(attachment, share, states)
    _keep_or_drop(optimizer, states)


def restore_pending(optimizer: Any) -> None:
    if states := _PENDING.pop(optimizer, None):
        for attachment, share in _hooked(optimizer).items():
            if _state_for(share, states):
                _restore(attachment, share, states)
        _keep_or_drop(optimizer, states)


def _state_for(share: list[Tensor], states: list[HookState]) -> HookState | None:
    wanted = set(share)
    return next((state for state in states if not wanted.isdisjoint(state.parameters)), None)


def _restore(attachment: "Attachment", share: list[Tensor], states: list[HookState]) -> None:
    """Takes the attachment's state out of `states`."""
    name, state = attachment.settings.name, _state_for(share, states)
    notes = []
    if state is None:
        if _is_main():
            print(f"This checkpoint has no communication hook state, so that of {name} starts afresh.", flush=True)
        state = HookState(name, attachment.world_size, share)
    else:
        states[:] = [other for other in states if other is not state]
        if state.hook != name:
            notes.append(f"it was saved with {state.hook} and the hook is now {name}, so only what fits is kept")
    notes += attachment.reducer.load(state, attachment.slots_of(share))
    if notes and _is_main():
        warnings.warn(f"Resuming the communication hook from a checkpoint: {'; '.join(notes)}.", stacklevel=2)


def _keep_or_drop(optimizer: Any, states: list[HookState]) -> None:
    for state in states:
        if _is_distributed() and not replicas_of(state.parameters):
            _PENDING.setdefault(optimizer, []).append(state)
        elif _is_main():
            message = (
                f"The checkpoint's state of the {state.hook} communication hook is dropped: no such hook runs now."
            )
            warnings.warn(message, stacklevel=2)
