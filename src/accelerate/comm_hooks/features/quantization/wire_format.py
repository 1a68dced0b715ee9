"""
Defines the bytes that the hooks `int8`, `int4`, `int2` and `int1` send, and the constants that all kernels must share.

A gradient is viewed as a matrix and cut into *tiles* of about 256 by 256 values. Each tile is encoded as one *record*,
which depends on no other tile. A tile of `R` rows and `C` columns has `B = ceil(R * C / block)` *blocks*, which are
groups of values that share a step size (the spacing of the levels to which they are rounded). The *unit* is a scale
factor for the whole tile. The tile's record has these fields, in little-endian order:

    Bytes                 Field
    4                     The unit: a float32 power of two, or NaN if a value in the tile is not finite
    4                     The seed of the random numbers
    B * block * bits / 8  The codes: an integer of `bits` bits for each value
    2 * B                 The step size of each block, as bfloat16
    R                     The scale of each row, as one byte
    C                     The scale of each column, as one byte
    0 to 7                Zeros, which pad the record to a multiple of 8 bytes

Number the tile's values row by row, and pad them with zeros to `B * block` values. Value `p` is then entry `p // B` of
block `p % B`. Blocks are interleaved in this way so that every loop runs along neighboring memory. If the codes take
`n` bytes, the code of value `p` is in byte `p % n`, shifted left by `bits * (p // n)`.

`kernels/torch_ops.py` explains how the fields are computed and decoded.
"""

from typing import NamedTuple


# A row's or column's scale is sent as a byte `k`. It stands for the float32 whose bits are
# `(k + SCALE_BIAS) << SCALE_SHIFT`, which is `(1 + (k % 4) / 4) * 2 ** (k // 4 - 48)`. The byte 0 stands for zero.
SCALE_SHIFT = 21
SCALE_BIAS = (127 - 48) * 4
# Divisors are raised to at least this value, so that reciprocals stay finite. It lies below the smallest scale.
TINY = 2.0**-50
# Stochastic rounding works on fixed-point numbers with this many bits of fraction.
FRACTION_BITS = 22
# The number of values that are rotated together, for 2 bits and 1 bit.
ROTATED_BLOCK = 256
# The norm that a block is given before it is rotated, chosen so that no sum overflows int16.
ROTATED_NORM = 2000.0
# The rotation multiplies that norm by 16, so a rotated value's standard deviation is about `2**DEVIATION_BITS`.
DEVIATION_BITS = 11
# A block with few nonzero values has few distinct values after the rotation, which would bias the rounding. Adding
# uniform noise (a dither) that is `2**DITHER_BITS` wide removes most of that bias.
DITHER_BITS = 8
# The quantization error can push a finite float16 value out of range, so decoding clamps to this value. A gradient
# that really has overflowed decodes to NaN, which the clamp keeps.
FLOAT16_MAX = 65504.0
# The constants of the random numbers: 2**32 over the golden ratio, and the multipliers of MurmurHash3's finalizer.
GOLDEN, MIX_FIRST, MIX_SECOND = 0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35


class Format(NamedTuple):
    """
    The settings in which the quantizing hooks `int8`, `int4`, `int2` and `int1` differ.

    Args:
        bits: The number of bits for each value: 8, 4, 2 or 1.
        block: The number of values that share a step size, which is the spacing of the levels to which they are
            rounded.
        rotates: If true, each block is rotated at random and then rounded to the nearest level. If false, each value
            is rounded up or down at random.
    """

    bits: int
    block: int
    rotates: bool

    def sections(self, rows: int, columns: int) -> list[int]:
        """
        Returns the size in bytes of each field in the encoding of a quantized matrix of `rows` by `columns` values.

        The seven fields are a scale factor for the whole matrix, the random seed, the packed quantized values, a step
        size for each block of `self.block` values, the row scales, the column scales, and padding to a multiple of 8
        bytes.
        """
        blocks = -(-rows * columns // self.block)
        sizes = [4, 4, blocks * self.block * self.bits // 8, 2 * blocks, rows, columns]
        return [*sizes, -sum(sizes) % 8]
