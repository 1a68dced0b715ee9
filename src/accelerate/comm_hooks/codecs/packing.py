"""
Packs neighbouring codes into bytes. Reading neighbours as one wider integer keeps every operation contiguous, and
so vectorised, and one multiplication moves all of them into place.
"""

import torch
from torch import Tensor


class Packing:
    """For signed codes of 4 or 2 bits."""

    def __init__(self, bits: int) -> None:
        count = 8 // bits
        self._word = {2: torch.int16, 4: torch.int32}[count]
        self._to_last_byte = 8 * (count - 1)
        # The shifted copies that this adds up never overlap, so nothing carries.
        self._spread = sum(1 << (8 + bits) * index for index in range(count))
        # What `unpack` multiplies a code by.
        self.gain = 2 ** (8 - bits)
        self._low_bits = int.from_bytes(bytes([2**bits - 1] * count), "little")
        self._high_bits = int.from_bytes(bytes([256 - self.gain] * count), "little", signed=True)

    def pack(self, codes: Tensor, out: Tensor) -> None:
        """Overwrites `codes`, which are int8."""
        words = codes.view(self._word).bitwise_and_(self._low_bits).mul_(self._spread)
        out.copy_(words.bitwise_right_shift_(self._to_last_byte))

    def unpack(self, packed: Tensor) -> Tensor:
        """Each code in the high bits of an int8, where its sign needs no extending."""
        words = packed.to(self._word, memory_format=torch.contiguous_format)
        return words.mul_(self._spread).bitwise_and_(self._high_bits).view(torch.int8)


NIBBLES = Packing(4)
CRUMBS = Packing(2)
