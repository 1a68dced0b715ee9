"""Warnings that hold for a built-in hook under any kind of parallel training."""

from collections.abc import Iterable, Iterator

import torch

from ..config.settings import Settings
from ..runtime.clock import is_supported


def hook_caveats(settings: Settings, device: torch.device, gradient_types: Iterable[torch.dtype]) -> Iterator[str]:
    """What will not work as the user may expect, for such gradients on `device`."""
    if settings.hook == "auto" and settings.all_options["pin"] is None and not is_supported(device):
        yield f"`auto` cannot time {device.type} devices. Name a hook from `accelerate comm-bench`."
    if settings.hook in ("fp16", "bf16") and any(dtype.itemsize == 2 for dtype in gradient_types):
        yield f"The {settings.name} hook saves nothing on gradients that are 16-bit already. `int8` halves them."
