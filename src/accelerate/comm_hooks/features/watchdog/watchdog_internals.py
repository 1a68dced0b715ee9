"""Wraps the private parts of torch that the stall watchdog uses. Nothing here touches a device."""

from contextlib import suppress
from operator import attrgetter

import torch

from ...runtime.torch_internals import all_groups


# A test checks that this list matches the code below. The watchdog still runs if a release of torch lacks a name.
_OPTIONAL_NAMES = attrgetter(
    "distributed.ProcessGroup._get_sequence_number_for_group",
    "nn.Module._load_state_dict_pre_hooks",
)


def load_pre_hooks(module: torch.nn.Module) -> dict:
    """
    Returns the module's own dictionary of the hooks that `load_state_dict` calls before it loads.

    A hook that is stored there under a fixed key replaces an older hook, which torch's public function cannot do. If
    torch lacks the dictionary, the result is a new, empty one, and hooks that are put there never run.
    """
    try:
        return module._load_state_dict_pre_hooks
    except AttributeError:
        return {}


def collectives_started() -> int:
    """
    Returns a counter that grows whenever this rank starts a collective on a process group that torch has registered.

    The stall watchdog takes a change in the counter as a sign that the rank is making progress.
    """
    count = 0
    for group in all_groups():
        with suppress(AttributeError, RuntimeError):
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count
