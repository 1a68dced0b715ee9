"""The bytes of a quantized tile, and the constants that all kernels share. `wire_format.md` specifies them."""

from typing import NamedTuple


# A scale's code `k` stands for the float32 whose bits are `(k + SCALE_BIAS) << SCALE_SHIFT`, and 0 for zero.
SCALE_SHIFT = 21
SCALE_BIAS = (127 - 48) * 4
# Keeps reciprocals finite. It lies below the smallest scale.
TINY = 2.0**-50
# Stochastic rounding works on fixed-point numbers with this many bits of fraction.
FRACTION_BITS = 22
ROTATED_BLOCK = 256
# The norm that a block is given before it is rotated, so that no sum leaves int16.
ROTATED_NORM = 2000.0
# The rotation multiplies it by 16, so a rotated value's standard deviation is about 2 to this power.
DEVIATION_BITS = 11
# A block of few values rotates onto a coarse lattice, which would bias the rounding. A dither this wide smooths it.
DITHER_BITS = 8
# A codec's error can carry a float16 value past the type's range, so decoding stops there. A true overflow is NaN.
FLOAT16_MAX = 65504.0
# Of the hash: 2**32 over the golden ratio, and the multipliers of MurmurHash3's finalizer.
GOLDEN, MIX_FIRST, MIX_SECOND = 0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35


class Format(NamedTuple):
    """
    How a quantized codec rounds and packs a tile.

    Args:
        bits: For each value: 8, 4, 2 or 1.
        block: The number of values that share a step size.
        rotates: Whether blocks are rotated and then rounded to the nearest level, or else rounded stochastically.
    """

    bits: int
    block: int
    rotates: bool

    def sections(self, rows: int, columns: int) -> list[int]:
        """The bytes of a tile's unit, seed, codes, steps, row scales, column scales and padding."""
        blocks = -(-rows * columns // self.block)
        sizes = [4, 4, blocks * self.block * self.bits // 8, 2 * blocks, rows, columns]
        return [*sizes, -sum(sizes) % 8]
