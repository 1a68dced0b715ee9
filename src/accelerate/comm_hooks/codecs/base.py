"""What a block codec is, and the one that only casts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


class Codec(ABC):
    """
    Turns blocks of `block` values into planes: tensors with one row a block. A block's rows depend on that block
    alone, so blocks can be cut into chunks and shards anywhere without changing a bit.
    """

    block: int
    # The type of the values that `encode` takes and `decode` gives.
    dtype: torch.dtype = torch.float32
    # The type and the row length of each plane. The last one is non-finite wherever the block was.
    planes: tuple[tuple[torch.dtype, int], ...]

    def empty(self, blocks: int, device: torch.device) -> list[Tensor]:
        return [torch.empty(blocks, width, dtype=dtype, device=device) for dtype, width in self.planes]

    @abstractmethod
    def encode(self, values: Tensor, planes: Sequence[Tensor], scratch: Tensor, sender: int) -> None:
        """
        Fills `planes` from `values`, which is `[blocks, block]` and stays as it is. `scratch` is like `values` and
        is overwritten. A random codec draws anew for each `sender`.
        """

    @abstractmethod
    def decode(self, planes: Sequence[Tensor], out: Tensor, senders: range, factor: float = 1.0) -> None:
        """Fills `out`, `[senders, blocks, block]`, with `factor` times what `planes`, `[senders, blocks, _]`, hold."""


@dataclass(frozen=True)
class CastCodec(Codec):
    """Sends each value in the type `wire`, which is exact if that is the gradient's own."""

    wire: torch.dtype
    block = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", torch.promote_types(self.wire, torch.float32))
        object.__setattr__(self, "planes", ((self.wire, 1),))

    def encode(self, values: Tensor, planes: Sequence[Tensor], scratch: Tensor, sender: int) -> None:
        planes[0].copy_(values)

    def decode(self, planes: Sequence[Tensor], out: Tensor, senders: range, factor: float = 1.0) -> None:
        torch.mul(planes[0].to(out.dtype), factor, out=out)


def block_peaks(values: Tensor, scratch: Tensor) -> Tensor:
    """The largest magnitude in each block, `[blocks, 1]`, or NaN."""
    # Without their sign, floats order as their bits do, NaN last, and the integer maximum is the faster one.
    return torch.abs(values, out=scratch).view(torch.int32).amax(-1, keepdim=True).view(torch.float32)
