"""
What Triton's kernels do to single values: loads, stores, random draws and scale codes.

bfloat16 is rounded with integers, because Triton's interpreter would truncate it. In all kernels, loops use `while`,
because with NumPy 2.4 the interpreter of Triton 3.6 cannot take a `range` of tensors.
"""

import triton
import triton.language as tl

from .. import wire_format as wire


# Kernels may read only globals of this type.
QUANTIZED, FLOAT32, BFLOAT16, FLOAT16 = (tl.constexpr(kind) for kind in range(4))
# The values that a program holds at once. With more, a thread of eight warps needs over 128 registers.
WINDOW = tl.constexpr(4096)
TINY = tl.constexpr(wire.TINY)
_SCALE_SHIFT, _SCALE_BIAS = map(tl.constexpr, (wire.SCALE_SHIFT, wire.SCALE_BIAS))
_HALF_A_SCALE = tl.constexpr(1 << wire.SCALE_SHIFT - 1)
_GOLDEN, _MIX_FIRST, _MIX_SECOND = map(tl.constexpr, (wire.GOLDEN, wire.MIX_FIRST, wire.MIX_SECOND))


@triton.jit
def typed(pointer: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == FLOAT32:
        return pointer.to(tl.pointer_type(tl.float32))
    elif KIND == BFLOAT16:
        return pointer.to(tl.pointer_type(tl.int16))
    else:
        return pointer.to(tl.pointer_type(tl.float16))


@triton.jit
def as_float(values: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == BFLOAT16:
        return (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        return values.to(tl.float32)


@triton.jit
def load(pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    return as_float(tl.load(typed(pointer, KIND) + offsets, mask, other=0), KIND)


@triton.jit
def store(pointer: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor, KIND: tl.constexpr) -> None:
    if KIND == BFLOAT16:
        bits = values.to(tl.int32, bitcast=True)
        nearest = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        tl.store(typed(pointer, KIND) + offsets, nearest.to(tl.int16), mask)
    else:
        tl.store(typed(pointer, KIND) + offsets, values, mask)


@triton.jit
def mix(words: tl.tensor) -> tl.tensor:
    words = words.to(tl.uint32)
    words = (words ^ words >> 16) * _MIX_FIRST
    words = (words ^ words >> 13) * _MIX_SECOND
    return words ^ words >> 16


@triton.jit
def draw(seed: tl.tensor, positions: tl.tensor) -> tl.tensor:
    return mix(seed.to(tl.uint32) + positions.to(tl.uint32) * _GOLDEN)


@triton.jit
def inverse(scales: tl.tensor) -> tl.tensor:
    return 1.0 / tl.maximum(scales, TINY)


@triton.jit
def scale_codes(mean_sizes: tl.tensor, mean_squares: tl.tensor) -> tl.tensor:
    bits = (tl.maximum(mean_sizes, TINY) * tl.sqrt(mean_squares)).to(tl.int32, bitcast=True)
    nearest = (bits + _HALF_A_SCALE >> _SCALE_SHIFT) - _SCALE_BIAS
    return tl.where(mean_sizes > 0, tl.minimum(tl.maximum(nearest, 1), 255), 0)


@triton.jit
def scales_of(codes: tl.tensor) -> tl.tensor:
    """For the code 0, which stands for zero, it gives a scale below all others."""
    return (codes + _SCALE_BIAS << _SCALE_SHIFT).to(tl.float32, bitcast=True)
