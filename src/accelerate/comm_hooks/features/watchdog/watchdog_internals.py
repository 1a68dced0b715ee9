"""Wraps the private parts of torch that the stall watchdog uses. Nothing here touches a device."""

from operator import attrgetter

import torch


# A test checks that this list matches the code below. The watchdog still runs if a release of torch lacks a name.
_OPTIONAL_NAMES = attrgetter("nn.Module._load_state_dict_pre_hooks")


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
