"""
The codecs of the INT hooks.

Adam divides each weight's gradient by its own history, so a small gradient matters as much as a large neighbour. Each
codec therefore first balances a tile: it divides it by a scale for each row and each column, until all are of about
one size. The error of a value then follows its own row and column, and a row or column of zeros stays zero.

The random numbers are seeded by the values' mantissas. So they need no state, and ignore a doubled loss scale.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ...codecs.base import Codec
from ...codecs.cast import CastCodec
from ...codecs.tiles import Tile, TileTable
from .fused import FusedTables
from .kernels import describe_kernels, kernels_for, triton_for
from .wire_format import GOLDEN, MIX_FIRST, ROTATED_BLOCK, Format


@dataclass(frozen=True)
class QuantizedCodec(Codec):
    """
    An unbiased codec of a few bits a value. It computes in float32.

    Args:
        seed: Changes every random draw.
    """

    format: ClassVar[Format]
    # A balanced block's error is at most this fraction of its largest value, or for a rotating format of its norm.
    error_bound: ClassVar[float]
    # The norm of the error over that of a tile of Gaussian values.
    typical_error: ClassVar[float]
    # Smaller tensors are few of the bytes, and norms and biases are sensitive.
    smallest_tensor = 1024
    can_starve = True
    seed: int = 0

    @classmethod
    def seeded(cls, seed: int) -> Codec:
        return cls(seed)

    @property
    def wire(self) -> Format:
        return self.format

    def salt(self, sender: int) -> int:
        return (sender * GOLDEN + self.seed * MIX_FIRST) % 2**32

    def load_kernels(self, device: torch.device) -> str:
        if triton_for(device):
            tile = Tile(0, 2, 2, 2)
            tables = FusedTables({self: TileTable([tile], [0])})
            values = torch.ones(4, dtype=torch.float32, device=device)
            payloads = values.new_empty(1, self.encoded_bytes(tile), dtype=torch.uint8)
            tables.encode(values, payloads[0], 0)
            tables.decode(payloads, values)
        return f"The INT codecs run on {describe_kernels(device)}."

    def keeping_zeros(self) -> Codec:
        return Int4Codec(self.seed) if self.format.rotates else self

    def fold(self, shape: Sequence[int]) -> tuple[int, int]:
        """Of all ways to fold `shape`, the one that needs the fewest scales."""
        size = math.prod(shape)
        rows = min((math.prod(shape[:cut]) for cut in range(len(shape) + 1)), key=lambda rows: rows + size // rows)
        return rows, size // rows

    def for_vectors(self, dtype: torch.dtype) -> Codec:
        """16 bits, since a vector has no rows and columns by which to balance its values."""
        return CastCodec(torch.bfloat16).for_vectors(dtype)

    def encoded_bytes(self, tile: Tile) -> int:
        return sum(self.format.sections(tile.rows, tile.columns))

    def encode(self, values: Tensor, table: TileTable, payload: Tensor, sender: int) -> None:
        kernels_for(values.device).encode(self.format, values, table, payload, self.salt(sender))

    def decode(self, payloads: Tensor, table: TileTable, out: Tensor, factor: float = 1.0) -> None:
        kernels_for(out.device).decode(self.format, payloads, table, out, factor)


class Int8Codec(QuantizedCodec):
    """
    Stochastic rounding to 255 evenly spaced levels that cover the block, which keeps a zero at zero. This is QSGD
    (Alistarh et al., 2017, https://arxiv.org/abs/1610.02132), scaled by the largest value, without entropy coding.
    """

    format = Format(bits=8, block=256, rotates=False)
    error_bound = 1.01 / 127
    typical_error = 0.0099
    average_error_bound = 0.02


class Int4Codec(QuantizedCodec):
    """QSGD as in `Int8Codec`, with 15 levels. Shorter blocks keep the levels closer together."""

    format = Format(bits=4, block=128, rotates=False)
    error_bound = 1.01 / 7
    typical_error = 0.166
    average_error_bound = 0.25


class Int2Codec(QuantizedCodec):
    """
    Applies a randomized Hadamard transform, which makes any block look Gaussian, and keeps the nearest of four evenly
    spaced levels. The step size makes the error orthogonal to the block, so that it averages to zero over rotations.
    This follows EDEN (Vargaftik et al., 2022, https://arxiv.org/abs/2108.08842).
    """

    format = Format(bits=2, block=ROTATED_BLOCK, rotates=True)
    error_bound = 0.5
    typical_error = 0.367
    average_error_bound = 0.6


class Int1Codec(QuantizedCodec):
    """As `Int2Codec`, with signs only. This is DRIVE (Vargaftik et al., 2021, https://arxiv.org/abs/2105.08339)."""

    format = Format(bits=1, block=ROTATED_BLOCK, rotates=True)
    error_bound = 1.0
    typical_error = 0.755
    average_error_bound = 0.95

    def for_averages(self) -> Codec:
        """Two bits, since the senders' errors shrink as they are averaged, and the average's own error does not."""
        return Int2Codec(self.seed)
