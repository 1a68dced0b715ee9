"""The rows that come with the core: `no`, `fp16` and `bf16` run on its engine, under DDP."""

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from ...config.engine_options import EXCLUDE, WITHIN_NODE, review
from ...config.schema import Feature
from ...config.torch_hooks import BF16, FP16, NO


if TYPE_CHECKING:
    from ...config.settings import Settings


def _caveat(settings: "Settings", device: torch.device, gradient_types: Collection[torch.dtype]) -> str | None:
    if any(dtype.itemsize == 2 for dtype in gradient_types):
        return f"The {settings.name} hook saves nothing on gradients that are 16-bit already. Choose a stronger one."
    return None


_OPTIONS = (EXCLUDE, WITHIN_NODE)

FEATURE = Feature(
    hooks=(
        replace(NO, implementation="codecs.cast:ExactCodec", options=_OPTIONS),
        replace(FP16, implementation="codecs.cast:Fp16Codec", options=_OPTIONS, caveat=_caveat),
        replace(
            BF16,
            implementation="codecs.cast:Bf16Codec",
            options=_OPTIONS,
            caveat=_caveat,
            as_intra_node="the same, in 16 bits within a machine",
        ),
    ),
    review=review,
    handles={"DDP": "ddp.handle:DDPHandle"},
)
