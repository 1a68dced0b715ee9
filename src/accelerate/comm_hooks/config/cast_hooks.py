"""
Declares the built-in hooks that no optional package in `features/` provides.

They are `bf16` and `fp16`, which send gradients in 16 bits, and `no`, which sends gradients unchanged.
"""

from collections.abc import Collection
from functools import partial

import torch

from ..codecs.cast import Bf16Codec, ExactCodec, Fp16Codec
from .schema import Hook, Options


def _caveat(name: str, options: Options, device: torch.device, gradient_types: Collection[torch.dtype]) -> str | None:
    """
    Returns the text of a warning if one of `gradient_types` is 16-bit already, and `None` otherwise.

    `name` is the hook `bf16` or `fp16`, which cannot shrink such gradients. `options` and `device` are not used.
    """
    if any(dtype.itemsize == 2 for dtype in gradient_types):
        return f"The {name} hook saves nothing on gradients that are 16-bit already. Choose a stronger one."
    return None


BF16 = Hook(
    "bf16",
    "half the bytes, with float32's range",
    lambda: Bf16Codec,
    as_intra_node="the same, in 16 bits within a machine",
    caveat=partial(_caveat, "bf16"),
    menu_position=2,
)
FP16 = Hook(
    "fp16",
    "half the bytes, finer than bf16, and scaled to keep float32's range",
    lambda: Fp16Codec,
    caveat=partial(_caveat, "fp16"),
    menu_position=2,
)
NO = Hook("no", "exact all-reduce, as in plain DDP", lambda: ExactCodec, menu_position=4)
