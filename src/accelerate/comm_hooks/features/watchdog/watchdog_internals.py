"""The private parts of torch that the watchdog reads. Nothing here touches a device."""

from contextlib import suppress
from operator import attrgetter

import torch

from ...runtime.torch_internals import all_groups


# A test holds this list to the code below. The watchdog does without any name that a release of torch lacks.
_OPTIONAL_NAMES = attrgetter(
    "distributed.ProcessGroup._get_sequence_number_for_group",
    "nn.Module._load_state_dict_pre_hooks",
)


def load_pre_hooks(module: torch.nn.Module) -> dict:
    """The hooks that `load_state_dict` calls first. Unlike the public way, a fixed key here replaces an older hook."""
    try:
        return module._load_state_dict_pre_hooks
    except AttributeError:
        return {}


def collectives_started() -> int:
    """A count that grows with each collective that this rank starts on a group that torch lists."""
    count = 0
    for group in all_groups():
        with suppress(AttributeError, RuntimeError):
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count
