"""
Defines the codecs of the hooks `int8`, `int4`, `int2` and `int1`. `kernels/torch_ops.py` writes their algorithm out as
numbered steps.

Adam divides each weight's gradient by that weight's own history, so a small gradient matters as much as a large
gradient next to it. Each codec therefore first *balances* a tile, which is a piece of a gradient matrix. The codec
divides the tile by a scale for each row and a scale for each column, so that all rows and columns have about the same
size. A value's error is then proportional to the size of its own row and column, and a row or column of zeros stays
zero.

The random numbers are seeded from the mantissas of the values. A codec therefore has no state to save, and doubling
the loss scale does not change how any value is rounded.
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
    The base class of the codecs that quantize gradients to a few bits a value.

    The rounding is random, and its error averages to zero. The codecs compute in float32, whatever the gradient's
    type. A subclass chooses the `format` (the number of bits and the way of rounding), and states the error bounds
    that the tests check.

    Args:
        seed: The option `random_seed`. Another seed gives other random numbers.
    """

    format: ClassVar[Format]
    # After balancing, a block's error is at most this fraction of the block's largest value. For a format that
    # rotates, it is a fraction of the block's norm.
    error_bound: ClassVar[float]
    # `norm(error) / norm(tile)` for a tile of Gaussian values.
    typical_error: ClassVar[float]
    # Smaller tensors are sent uncompressed. They add few bytes, and normalization weights and biases are sensitive.
    smallest_tensor = 1024
    loses_small_values = True
    seed: int = 0

    @classmethod
    def seeded(cls, seed: int) -> Codec:
        return cls(seed)

    @property
    def wire(self) -> Format:
        return self.format

    def salt(self, sender: int) -> int:
        """
        Returns a 32-bit number, computed from `sender` and `self.seed`, that is mixed into the seeds of the random
        rounding.

        `sender` identifies the rank that encodes. Different senders get different numbers, and so round independently.
        """
        return (sender * GOLDEN + self.seed * MIX_FIRST) % 2**32

    def load_kernels(self, device: torch.device) -> str:
        """
        Compiles or loads the kernels for `device`, and returns a sentence that tells the user which kernels will run.

        Triton compiles a kernel at its first launch, so where Triton is used, this method encodes and decodes a 2 by 2
        matrix. If that fails, the codecs fall back to torch operations before training starts.
        """
        if triton_for(device):
            tile = Tile(0, 2, 2, 2)
            tables = FusedTables({self: TileTable([tile], [0])})
            values = torch.ones(4, dtype=torch.float32, device=device)
            payloads = values.new_empty(1, self.encoded_bytes(tile), dtype=torch.uint8)
            tables.encode(values, payloads[0], 0)
            tables.decode(payloads, values)
        return f"The INT codecs run on {describe_kernels(device)}."

    def keeping_zeros(self) -> Codec:
        """
        Returns a codec that decodes each zero as zero: this codec, or `int4` if this codec is `int2` or `int1`.

        `int2` and `int1` apply a random rotation to each block of values before rounding. That spreads the rounding
        error over all values of a block, including the zeros.
        """
        return Int4Codec(self.seed) if self.format.rotates else self

    def fold(self, shape: Sequence[int]) -> tuple[int, int]:
        """
        Returns the numbers of rows and columns of the matrix as which a tensor of `shape` is quantized.

        The leading dimensions become the rows, and the remaining dimensions the columns. A scale factor is sent for
        each row and each column, so the split with the smallest `rows + columns` is chosen. For example, `(64, 32, 3,
        3)` gives `(64, 288)`.
        """
        size = math.prod(shape)
        rows = min((math.prod(shape[:cut]) for cut in range(len(shape) + 1)), key=lambda rows: rows + size // rows)
        return rows, size // rows

    def for_vectors(self, dtype: torch.dtype) -> Codec:
        """
        Returns the codec for data of a single row, such as a bias: bfloat16, or `dtype` itself if that has 16 bits.

        A vector is not quantized, because it has no rows and columns whose separate scale factors would keep small
        values precise beside large values. `dtype` is the gradient's type.
        """
        return CastCodec(torch.bfloat16).for_vectors(dtype)

    def encoded_bytes(self, tile: Tile) -> int:
        return sum(self.format.sections(tile.rows, tile.columns))

    def encode(self, values: Tensor, table: TileTable, payload: Tensor, sender: int) -> None:
        kernels_for(values.device).encode(self.format, values, table, payload, self.salt(sender))

    def decode(self, payloads: Tensor, table: TileTable, out: Tensor, factor: float = 1.0) -> None:
        kernels_for(out.device).decode(self.format, payloads, table, out, factor)


class Int8Codec(QuantizedCodec):
    """
    Rounds each value up or down at random, to one of 255 evenly spaced levels. A zero stays zero.

    The levels cover the largest magnitude in each block of 256 values. This is QSGD (Alistarh et al., 2017,
    https://arxiv.org/abs/1610.02132), scaled by the largest value and without entropy coding.
    """

    format = Format(bits=8, block=256, rotates=False)
    error_bound = 1.01 / 127
    typical_error = 0.0099
    average_error_bound = 0.02


class Int4Codec(QuantizedCodec):
    """
    Rounds each value up or down at random, to one of 15 evenly spaced levels. A zero stays zero.

    This is QSGD, as in `Int8Codec`. A block has only 128 values, because a shorter block tends to have a smaller
    largest value, which keeps the levels closer together.
    """

    format = Format(bits=4, block=128, rotates=False)
    error_bound = 1.01 / 7
    typical_error = 0.166
    average_error_bound = 0.25


class Int2Codec(QuantizedCodec):
    """
    Rotates each block of 256 values at random, and rounds each result to one of four evenly spaced levels.

    The rotation is a randomized Hadamard transform, after which any block looks Gaussian. The spacing of the levels is
    chosen so that the error is orthogonal to the block, and the error therefore averages to zero over rotations. This
    follows EDEN (Vargaftik et al., 2022, https://arxiv.org/abs/2108.08842). Unlike EDEN's levels, these are evenly
    spaced, so that decoding can work in integers.
    """

    format = Format(bits=2, block=ROTATED_BLOCK, rotates=True)
    error_bound = 0.5
    typical_error = 0.367
    average_error_bound = 0.6


class Int1Codec(QuantizedCodec):
    """
    Rotates each block of 256 values at random, as `Int2Codec` does, and sends only the sign of each result.

    This is DRIVE (Vargaftik et al., 2021, https://arxiv.org/abs/2105.08339).
    """

    format = Format(bits=1, block=ROTATED_BLOCK, rotates=True)
    error_bound = 1.0
    typical_error = 0.755
    average_error_bound = 0.95

    def for_averages(self) -> Codec:
        """
        Returns the 2-bit codec, which the second half of an all-reduce uses to send the averages to all ranks.

        The errors in the ranks' own gradients partly cancel when they are averaged. The error from encoding the
        average does not, so the average gets a second bit.
        """
        return Int2Codec(self.seed)
