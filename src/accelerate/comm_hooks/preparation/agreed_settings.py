"""
Checks that all ranks have the same communication settings.

Ranks with different hooks would start different collectives.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist

from ..config.custom import load_custom_hook
from ..config.settings import Settings
from ..config.table import OPTIONS
from ..runtime.agreement import require_agreement


def _describe(settings: Settings, in_full: bool) -> str:
    """
    Returns one line of text that names the hook, its options and the other communication settings in force.

    With `in_full`, a hook's options at their defaults are included. Ranks can then compare the text, even if only one
    of them has spelled out a default.
    """
    parts = [settings.describe(with_defaults=in_full) if settings.compresses else "no hook"]
    if not settings.compresses:
        parts += [f"{name}={value}" for name, value in settings.options.items() if value != OPTIONS[name].default]
    if settings.bucket_cap_mb is not None and (settings.has_hook or settings.acts_on_optimizer):
        parts.append(f"bucket_cap_mb={settings.bucket_cap_mb}")
    parts += [name if value is True else f"{name}={value}" for name, value in settings.fields.items()]
    return " with ".join(parts)


def agreed_settings(read: Callable[[], Settings], group: dist.ProcessGroup, device: torch.device) -> Settings:
    """
    Returns the communication settings that `read()` gives, after checking that all ranks of `group` have the same
    settings.

    Every rank of `group` must call this function, which blocks on an all-gather on `device`. Every rank raises if the
    settings differ, if `read` raises on any rank, or if any rank cannot load a hook that the user wrote.
    """

    def read_and_check() -> Settings:
        if (settings := read()).built_in is None:
            load_custom_hook(settings)
        return settings

    message = (
        "The ranks have different DDP communication settings. {}. Give every machine the same config file, flags and "
        "ACCELERATE_DDP_* variables, except ACCELERATE_DDP_NODE."
    )
    return require_agreement(read_and_check, _describe, group, device, message)
