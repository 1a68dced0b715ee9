"""
Holds the small Triton functions that the quantizer's kernels share: loads, stores, random numbers and the one-byte
encoding of scale factors.

A `KIND` or `DTYPE` argument is one of the constants `FLOAT32`, `BFLOAT16` and `FLOAT16`.

The kernels must also run in Triton's interpreter, which checks them without a GPU. That has two effects. bfloat16 is
rounded with integer operations, because the interpreter would truncate it. All loops with a variable bound use
`while`, because with NumPy 2.4 the interpreter of Triton 3.6 cannot take a `range` of tensors.
"""

import triton
import triton.language as tl

from .. import wire_format as wire


# The ways in which a tile can be stored. Triton lets a kernel read only those globals that are `tl.constexpr`.
QUANTIZED, FLOAT32, BFLOAT16, FLOAT16 = (tl.constexpr(kind) for kind in range(4))
# The number of values that a Triton program holds at once. With more, each thread of a program with eight warps would
# need over 128 registers.
WINDOW = tl.constexpr(4096)
TINY = tl.constexpr(wire.TINY)
_SCALE_SHIFT, _SCALE_BIAS = map(tl.constexpr, (wire.SCALE_SHIFT, wire.SCALE_BIAS))
_HALF_A_SCALE = tl.constexpr(1 << wire.SCALE_SHIFT - 1)
_GOLDEN, _MIX_FIRST, _MIX_SECOND = map(tl.constexpr, (wire.GOLDEN, wire.MIX_FIRST, wire.MIX_SECOND))


@triton.jit
def typed(pointer: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """
    Casts `pointer` to a pointer to values of the type `KIND`. A bfloat16 is addressed as an int16.

    `KIND` is one of the constants `FLOAT32`, `BFLOAT16` and `FLOAT16`.
    """
    if KIND == FLOAT32:
        return pointer.to(tl.pointer_type(tl.float32))
    elif KIND == BFLOAT16:
        return pointer.to(tl.pointer_type(tl.int16))
    else:
        return pointer.to(tl.pointer_type(tl.float16))


@triton.jit
def as_float(values: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """
    Converts `values` of the type `KIND` to float32. bfloat16 values must be passed as their bits, in an int16.

    `KIND` is one of the constants `FLOAT32`, `BFLOAT16` and `FLOAT16`.
    """
    if KIND == BFLOAT16:
        return (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        return values.to(tl.float32)


@triton.jit
def load(pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """
    Loads values of the type `KIND` from `pointer + offsets`, and returns them as float32. Gives 0 where `mask` is
    false.

    `KIND` is one of the constants `FLOAT32`, `BFLOAT16` and `FLOAT16`.
    """
    return as_float(tl.load(typed(pointer, KIND) + offsets, mask, other=0), KIND)


@triton.jit
def store(pointer: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor, KIND: tl.constexpr) -> None:
    """
    Rounds the float32 `values` to the nearest value of the type `KIND`, and stores them at `pointer + offsets` where
    `mask` is true.

    `KIND` is one of the constants `FLOAT32`, `BFLOAT16` and `FLOAT16`.
    """
    if KIND == BFLOAT16:
        bits = values.to(tl.int32, bitcast=True)
        nearest = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        tl.store(typed(pointer, KIND) + offsets, nearest.to(tl.int16), mask)
    else:
        tl.store(typed(pointer, KIND) + offsets, values, mask)


@triton.jit
def mix(words: tl.tensor) -> tl.tensor:
    """Hashes the low 32 bits of each word with MurmurHash3's finalizer."""
    words = words.to(tl.uint32)
    words = (words ^ words >> 16) * _MIX_FIRST
    words = (words ^ words >> 13) * _MIX_SECOND
    return words ^ words >> 16


@triton.jit
def draw(seed: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """Returns the random 32-bit words at `positions` in the sequence that `seed` defines."""
    return mix(seed.to(tl.uint32) + positions.to(tl.uint32) * _GOLDEN)


@triton.jit
def inverse(scales: tl.tensor) -> tl.tensor:
    """Returns `1 / scales`. A scale below `TINY` counts as `TINY`, so that the result is finite."""
    return 1.0 / tl.maximum(scales, TINY)


@triton.jit
def scale_codes(mean_sizes: tl.tensor, mean_squares: tl.tensor) -> tl.tensor:
    """
    Returns the scale factor of each row or column of a matrix, `mean_size * sqrt(mean_square)`, rounded to a byte.

    `mean_sizes` holds the mean magnitudes, and `mean_squares` the mean squares after dividing by those magnitudes. The
    byte `k` stands for `(1 + (k % 4) / 4) * 2 ** (k // 4 - 48)`. The byte is 0 only if the mean magnitude is zero or
    NaN.
    """
    bits = (tl.maximum(mean_sizes, TINY) * tl.sqrt(mean_squares)).to(tl.int32, bitcast=True)
    nearest = (bits + _HALF_A_SCALE >> _SCALE_SHIFT) - _SCALE_BIAS
    return tl.where(mean_sizes > 0, tl.minimum(tl.maximum(nearest, 1), 255), 0)


@triton.jit
def scales_of(codes: tl.tensor) -> tl.tensor:
    """
    Returns the float32 scale factors of rows or columns that the bytes `codes` stand for.

    The byte `k` stands for `(1 + (k % 4) / 4) * 2 ** (k // 4 - 48)`. The byte 0 stands for zero, but gives a positive
    scale below all others here. A decoder must treat that byte itself.
    """
    return (codes + _SCALE_BIAS << _SCALE_SHIFT).to(tl.float32, bitcast=True)
