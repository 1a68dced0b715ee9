"""
Packs neighbouring codes into bytes. Reading neighbours as one wider integer keeps every operation contiguous, and
so vectorised.
"""

import torch
from torch import Tensor


def pack_nibbles(codes: Tensor, out: Tensor) -> None:
    """Packs int8 `codes` from 0 to 15, two to a byte."""
    pairs = codes.view(torch.int16)
    out.copy_((pairs >> 4).bitwise_or_(pairs))


def unpack_nibbles(packed: Tensor) -> Tensor:
    pairs = packed.to(torch.int16, memory_format=torch.contiguous_format)
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.int8)


def pack_crumbs(codes: Tensor, out: Tensor) -> None:
    """Packs int8 `codes` from 0 to 3, four to a byte."""
    quads = codes.view(torch.int32)
    pairs = (quads >> 6).bitwise_or_(quads)
    out.copy_(pairs.bitwise_or_(pairs >> 12))


def unpack_crumbs(packed: Tensor) -> Tensor:
    quads = packed.to(torch.int32, memory_format=torch.contiguous_format)
    quads.bitwise_or_(quads << 12)
    return quads.bitwise_or_(quads << 6).bitwise_and_(0x03030303).view(torch.int8)
