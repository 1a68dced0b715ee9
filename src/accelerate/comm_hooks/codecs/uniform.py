"""Rounds to the nearest of evenly spaced levels that span each block. Cheap, deterministic, and zero stays zero."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .base import Codec, block_peaks
from .packing import NIBBLES


class _UniformCodec(Codec):
    """
    No value moves by more than half a step: `|error| <= peak * (1 + 2**-7) / (2 * levels) + 2**-126`, where `peak`
    is the largest magnitude in its block. Scales are bfloat16, which has float32's range in half the bytes.
    """

    # Levels on each side of zero.
    levels: int

    def _round(self, values: Tensor, scales: Tensor, scratch: Tensor) -> Tensor:
        """int32 values whose low byte is the nearest level."""
        steps = block_peaks(values, scratch).div_(self.levels).clamp_(min=torch.finfo(torch.float32).tiny)
        # bfloat16 rounds a step down by at most 2**-8, which is too little to push a value past the last level.
        steps.copy_(scales.copy_(steps))
        # Floats of this size are whole numbers, so one pass divides, rounds and converts.
        whole = values.new_full((self.block,), 1.5 * 2**23)
        return torch.addcdiv(whole, values, steps, out=scratch).view(torch.int32)


class Int8Codec(_UniformCodec):
    """8.06 bits a value."""

    block = 256
    levels = 127
    planes = ((torch.int8, 256), (torch.bfloat16, 1))

    def encode(self, values: Tensor, planes: Sequence[Tensor], scratch: Tensor, sender: int) -> None:
        planes[0].copy_(self._round(values, planes[1], scratch))

    def decode(self, planes: Sequence[Tensor], out: Tensor, senders: range, factor: float = 1.0) -> None:
        out.copy_(planes[0]).mul_(planes[1].float().mul_(factor))


class Int4Codec(_UniformCodec):
    """4.25 bits a value. Short blocks keep an outlier from flattening many neighbours."""

    block = 64
    levels = 7
    planes = ((torch.uint8, 32), (torch.bfloat16, 1))

    def encode(self, values: Tensor, planes: Sequence[Tensor], scratch: Tensor, sender: int) -> None:
        NIBBLES.pack(self._round(values, planes[1], scratch).to(torch.int8), planes[0])

    def decode(self, planes: Sequence[Tensor], out: Tensor, senders: range, factor: float = 1.0) -> None:
        out.copy_(NIBBLES.unpack(planes[0])).mul_(planes[1].float().mul_(factor / NIBBLES.gain))
