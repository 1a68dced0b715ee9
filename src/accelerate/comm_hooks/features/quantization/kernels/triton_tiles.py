"""
Holds the Triton code that rounds, packs and decodes one tile (a piece of a gradient matrix). These are steps 4 to 10
of `torch_ops.py`.

The Triton programs along the grid's second axis divide the tile's *blocks* (groups of values that share a step size)
among themselves. A tensor named `blocks` has the shape `[block length, number of blocks]`, and `numbers` holds the
indices of those blocks within the tile. `FORMAT` is a `Format` as one integer, `block * 32 + rotates * 16 + bits`.

Decoding must give exactly the bits that `torch_ops` gives, so it must be compiled without fused multiply-add.
"""

import triton
import triton.language as tl

from .. import wire_format as wire
from .triton_values import BFLOAT16, FLOAT16, FLOAT32, TINY, WINDOW, draw, inverse, load, scales_of, store, typed


_FRACTION_BITS, _DITHER_BITS = map(tl.constexpr, (wire.FRACTION_BITS, wire.DITHER_BITS))
_ROTATED_NORM, _DEVIATION_BITS = map(tl.constexpr, (wire.ROTATED_NORM, wire.DEVIATION_BITS))
_FLOAT16_MAX = tl.constexpr(wire.FLOAT16_MAX)
_FRACTION_ONE, _HALF_A_DITHER = map(tl.constexpr, (1 << wire.FRACTION_BITS, 1 << wire.DITHER_BITS - 1))


@triton.jit
def _signs(draws: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    """Returns a column of random signs, 1 or -1, chosen by bit number `BIT` of each of `draws`."""
    return 1 - 2 * (draws >> BIT & 1).to(tl.int32)[:, None]


@triton.jit
def _hadamard(blocks: tl.tensor) -> tl.tensor:
    """
    Returns the unnormalized Hadamard transform of each column of `blocks`. A column holds 256 whole numbers.

    The transform is computed as two float16 products with the 16 by 16 Hadamard matrix. When decoding, float16 holds
    all operands exactly: they stay under 2,048, or under 4,096 once they are even. When encoding, the operands may be
    rounded, which is allowed because encoders need not agree bit for bit.
    """
    COUNT: tl.constexpr = blocks.shape[1]
    shared = tl.arange(0, 16)[:, None] & tl.arange(0, 16)[None, :]
    # Bit `n` of 0x6996 is the parity of `n`.
    matrix = (1 - 2 * (0x6996 >> shared & 1)).to(tl.float16)
    for _ in tl.static_range(2):
        product = tl.dot(matrix, tl.reshape(blocks.to(tl.float16), (16, 16 * COUNT)))
        blocks = tl.reshape(tl.permute(tl.reshape(product, (16, 16, COUNT)), (1, 0, 2)), (256, COUNT))
    return blocks


@triton.jit
def _round_stochastically(
    blocks: tl.tensor, seed: tl.tensor, numbers: tl.tensor, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """
    Rounds each value of `blocks` up or down at random, to a multiple of its block's step size. This is step 5 of the
    algorithm in `torch_ops.py`.

    Each column of `blocks` is a *block*: values that share a *step size*, the spacing of the levels to which they are
    rounded. `numbers` holds the blocks' indices within their matrix, which select their random numbers. Returns each
    block's step size, as the bits of a bfloat16, and each value's code, which is the multiple plus `2 ** (BITS - 1)`.
    """
    LENGTH: tl.constexpr = blocks.shape[0]
    HALF: tl.constexpr = 1 << BITS - 1
    peaks = tl.maximum(tl.max(tl.abs(blocks), 0), TINY)
    # The step size is rounded up to a bfloat16, so that no value lies beyond the last level.
    steps = (peaks / (HALF - 1)).to(tl.int32, bitcast=True) + 0x100FF >> 16
    gains = 1.0 / (steps << 16).to(tl.float32, bitcast=True) * _FRACTION_ONE
    # The two random fractions are added in the top bits of a word, where overflow takes their sum modulo 1 for free.
    SPARE: tl.constexpr = 32 - _FRACTION_BITS
    by_entry, by_block = draw(seed, tl.arange(0, LENGTH)), draw(seed, numbers + LENGTH) >> SPARE << SPARE
    dither = (by_entry[:, None] + by_block[None, :] >> SPARE).to(tl.int32)
    return steps, ((blocks * gains[None, :]).to(tl.int32) + dither >> _FRACTION_BITS) + HALF


@triton.jit
def _rotate_and_round(blocks: tl.tensor, seed: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """
    Rotates each block at random, and rounds each rotated value to one of `2**BITS` levels. This is step 6 of the
    algorithm in `torch_ops.py`.

    Each column of `blocks` is a *block*: values that share a *step size*, the spacing of the levels to which they are
    rounded. The rotation is two rounds of random sign flips and a Hadamard transform. Returns each block's step size,
    as the bits of a bfloat16, and each value's code, which numbers its level from 0.
    """
    HALF: tl.constexpr = 1 << BITS - 1
    draws = draw(seed, tl.arange(0, 256))
    squares = tl.sum(blocks * blocks, 0)
    gains = inverse(tl.sqrt(squares)) * _ROTATED_NORM
    whole = (blocks * (gains * 65536.0)[None, :]).to(tl.int32) + (draws >> 2 & 0xFFFF).to(tl.int32)[:, None] >> 16
    rotated = _hadamard((_hadamard(whole * _signs(draws, 0)).to(tl.int32) + 8 >> 4) * _signs(draws, 1)).to(tl.int32)
    dither = (draws >> 32 - _DITHER_BITS).to(tl.int32)[:, None] - _HALF_A_DITHER
    codes = tl.minimum(tl.maximum((rotated + dither >> _DEVIATION_BITS) + HALF, 0), 2 * HALF - 1)
    overlaps = tl.maximum(tl.sum((2 * codes - (2 * HALF - 1)) * rotated, 0), 1)
    steps = (squares * gains / (16 * overlaps).to(tl.float32)).to(tl.int32, bitcast=True)
    return steps + (seed & 0xFFFF).to(tl.int32) >> 16, codes


@triton.jit
def _opaque(value: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """
    Returns `value` unchanged, in a way that makes the compiler believe that it depends on the loop's `counter`.

    `counter >> 30` is always zero, which the compiler cannot prove. Without this, the compiler would compute
    everything that follows from `value` once, before the loop. It would keep those results in a register for each of a
    thread's values, and run out of registers.
    """
    return value + (counter >> 30)


@triton.jit
def _places(numbers: tl.tensor, count: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    """
    Returns the positions of the entries of some blocks, in an array that interleaves `count` blocks.

    A block is a group of `LENGTH` entries that lie `count` apart, and `numbers` holds the indices of the wanted
    blocks. The result has the shape `[LENGTH, len(numbers)]`, and holds `k * count + numbers[b]` at `[k, b]`. The sum
    is arranged so that a thread needs only one instruction for each of its values.
    """
    RUN: tl.constexpr = LENGTH // 16
    first = (tl.arange(0, RUN) * count)[:, None] + numbers[None, :]
    places = first[None, :, :] + tl.arange(0, 16)[:, None, None] * (RUN * count)
    return tl.max_contiguous(tl.reshape(places, (LENGTH, numbers.shape[0])), [1, numbers.shape[0]])


@triton.jit
def _locate(
    numbers: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    divider: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """
    Finds where the values of some blocks lie in a tile (a piece of a gradient matrix) of `rows` by `columns` values.

    The tile's rows lie `stride` values apart. Its values, numbered row by row, are dealt in turn into `count` blocks
    of `BLOCK` values, and `numbers` holds the indices of the wanted blocks.

    Returns four tensors of the shape `[BLOCK, len(numbers)]`: each value's row, its column plus 1, its offset in
    memory plus 1, and whether it lies inside the tile. Padding beyond the tile gets the position of the tile's last
    value, so that loads from these positions need no mask. `divider` comes from `divider_for(columns)`, and lets the
    code divide by `columns` quickly.
    """
    places = _places(numbers + 1, count, BLOCK)
    inside = places <= tl.where(numbers < count, rows * columns, 0)[None, :]
    places = tl.minimum(places, rows * columns).to(tl.uint32)
    i = tl.umulhi(places, divider.to(tl.uint32)) >> (divider >> 32).to(tl.uint32)
    # Tells the compiler that neighboring blocks lie side by side in memory, which it cannot see through a division.
    GROUP: tl.constexpr = numbers.shape[0]
    i = tl.max_contiguous(i, [1, GROUP])
    j = tl.max_contiguous(places + i * (-columns).to(tl.uint32), [1, GROUP])
    return i, j, tl.max_contiguous(places + i * (stride - columns).to(tl.uint32), [1, GROUP]), inside


def divider_for(columns: int) -> int:
    """
    Returns a constant with which a kernel divides by `columns` through one multiplication and one shift.

    The low 32 bits are the multiplier, and the higher bits are the shift. The multiplier is rounded down, and
    `_locate` makes up for that by adding 1 to the dividend: `p // columns == (p + 1) * multiplier >> (32 + shift)`.
    """
    shift = columns.bit_length() - 1
    return shift << 32 | ((1 << 32 + shift) - 1) // columns


@triton.jit
def sections(
    record: tl.tensor, rows: tl.tensor, columns: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """
    Finds the fields of a quantized matrix of `rows` by `columns` values, whose encoded bytes start at `record`.

    Returns the number of blocks (groups of values that share a step size), a pointer to the blocks' step sizes, and a
    pointer to the bytes of the row scales, which the column scales follow. `FORMAT` is `block length * 32 + rotates *
    16 + bits per value`.
    """
    count = tl.cdiv(rows * columns, FORMAT // 32)
    steps = record + 8 + FORMAT // 32 * (FORMAT % 16) // 8 * count
    return count, steps, steps + 2 * count


@triton.jit
def encode_quantized(
    tile: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    divider: tl.tensor,
    record: tl.tensor,
    gains: tl.tensor,
    unit: tl.tensor,
    gain: tl.tensor,
    seed: tl.tensor,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """
    Quantizes this Triton program's share of `tile`, and writes the result into the bytes at `record`. These are steps
    4 to 7 of the algorithm in `torch_ops.py`.

    `tile` points to a piece of a gradient matrix, with `rows` by `columns` values of the type `DTYPE`, whose rows lie
    `stride` values apart. `divider` is `divider_for(columns)`, for fast division, and `FORMAT` is the quantizer's
    `Format` as one integer.

    The stages in `triton_balance.py` must have run first, and have written a scale factor for each row and column into
    `record`. This function writes all other fields. `gains` points to the reciprocals of the row scales and then of
    the column scales. `unit` holds the bits of the power of two by which the whole tile is divided, and `gain` is its
    reciprocal.
    """
    BITS: tl.constexpr = FORMAT % 16
    BLOCK: tl.constexpr = FORMAT // 32
    BYTES: tl.constexpr = BLOCK * BITS // 8
    GROUP: tl.constexpr = WINDOW // BLOCK
    count, steps, codes = sections(record, rows, columns, FORMAT)
    tl.store(codes + rows + columns + tl.arange(0, 8), 0, tl.arange(0, 8) < (-(2 * count + rows + columns) & 7))
    header = record.to(tl.pointer_type(tl.int32))
    tl.store(header, unit)
    tl.store(header + 1, seed.to(tl.int32))
    first = tl.program_id(1) * GROUP
    while first < count:
        numbers = first + tl.arange(0, GROUP)
        i, j, offsets, inside = _locate(numbers, _opaque(count, first), rows, columns, stride, divider, BLOCK)
        balance = tl.load(gains + i) * tl.load(gains + (rows - 1) + j)
        blocks = load(tile - 1, offsets, inside, DTYPE) * gain * tl.maximum(balance, 1.0)
        if FORMAT & 16:
            step_bits, levels = _rotate_and_round(blocks, seed, BITS)
        else:
            step_bits, levels = _round_stochastically(blocks, seed, numbers, BITS)
        shifts = BITS * tl.arange(0, 8 // BITS)[:, None, None]
        packed = tl.sum(tl.reshape(levels, (8 // BITS, BYTES, GROUP)) << shifts, 0).to(tl.uint8)
        bytes_at = _places(numbers, _opaque(count, first), BYTES).to(tl.uint32)
        tl.store(record + 8 + bytes_at, packed, (numbers < count)[None, :])
        tl.store(typed(steps, BFLOAT16) + numbers, step_bits.to(tl.int16), numbers < count)
        first += tl.num_programs(1) * GROUP


@triton.jit
def decode_quantized(
    records: tl.tensor,
    senders: tl.tensor,
    pitch: tl.tensor,
    factor: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    divider: tl.tensor,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """
    Decodes this Triton program's share of `tile` from `senders` ranks, and writes the sum times `factor` to `tile`.

    `tile` points to a piece of a gradient matrix, with `rows` by `columns` values of the type `DTYPE`, whose rows lie
    `stride` values apart. `divider` is `divider_for(columns)`, for fast division, and `FORMAT` is the quantizer's
    `Format` as one integer.

    The first sender's encoding starts at `records`, and each further sender's lies `pitch` bytes later. These are
    steps 8 to 10 of `torch_ops.py`.
    """
    BITS: tl.constexpr = FORMAT % 16
    BLOCK: tl.constexpr = FORMAT // 32
    BYTES: tl.constexpr = BLOCK * BITS // 8
    GROUP: tl.constexpr = WINDOW // BLOCK
    tl.assume(senders > 0)
    count, first = tl.cdiv(rows * columns, BLOCK), tl.program_id(1) * GROUP
    while first < count:
        numbers = first + tl.arange(0, GROUP)
        i, j, offsets, inside = _locate(numbers, _opaque(count, first), rows, columns, stride, divider, BLOCK)
        # The sum starts at -0.0, because starting at +0.0 would lose the sign of a negative zero.
        total = tl.full((BLOCK, GROUP), -(2**31), tl.int32).to(tl.float32, bitcast=True)
        sender = 0
        while sender < senders:
            record = records + _opaque(sender, sender) * pitch
            _, steps, codes = sections(record, rows, columns, FORMAT)
            bytes_at = _places(numbers, _opaque(count, sender), BYTES).to(tl.uint32)
            packed = tl.load(record + 8 + bytes_at, (numbers < count)[None, :], other=0).to(tl.int32)
            shifts = BITS * tl.arange(0, 8 // BITS)[:, None, None]
            levels = tl.reshape(packed[None, :, :] >> shifts & (1 << BITS) - 1, (BLOCK, GROUP))
            if FORMAT & 16:
                draws = draw(tl.load(record.to(tl.pointer_type(tl.int32)) + 1), tl.arange(0, BLOCK))
                rotated = _hadamard(_hadamard(2 * levels - ((1 << BITS) - 1)) * _signs(draws, 1))
                # The signs are applied to integers, because a float zero would turn into -0.0.
                levels = rotated.to(tl.int32) * _signs(draws, 0)
            else:
                levels -= 1 << BITS - 1
            gains = load(steps, numbers, numbers < count, BFLOAT16) * (tl.load(typed(record, FLOAT32)) * factor)
            by_row, by_column = tl.load(codes + i).to(tl.int32), tl.load(codes + (rows - 1) + j).to(tl.int32)
            scales = tl.minimum(scales_of(by_row) * scales_of(by_column), 1.0)
            # The scale must be zero if the row's or the column's byte is 0, and `scales_of` leaves that to its caller.
            scales = tl.minimum(scales, (by_row * by_column).to(tl.float32))
            total += levels.to(tl.float32) * gains[None, :] * scales
            sender += 1
        if DTYPE == FLOAT16:
            # NaN fails both comparisons, and so stays. Triton's `minimum` would drop it.
            total = tl.where(total > _FLOAT16_MAX, _FLOAT16_MAX, tl.where(total < -_FLOAT16_MAX, -_FLOAT16_MAX, total))
        store(tile - 1, offsets, total, inside, DTYPE)
        first += tl.num_programs(1) * GROUP


@triton.jit
def encode_cast(flat: tl.tensor, size: tl.tensor, record: tl.tensor, KIND: tl.constexpr, DTYPE: tl.constexpr) -> None:
    """
    Converts the `size` values at `flat` from the type `DTYPE` to the type `KIND`, and writes them at `record`.

    Each type is one of the constants `FLOAT32`, `BFLOAT16` and `FLOAT16`. The Triton programs along the grid's second
    axis share the work.
    """
    first = tl.program_id(1) * WINDOW
    while first < size:
        places = first + tl.arange(0, WINDOW)
        store(record, places, load(flat, places, places < size, DTYPE), places < size, KIND)
        first += tl.num_programs(1) * WINDOW


@triton.jit
def decode_cast(
    records: tl.tensor,
    senders: tl.tensor,
    pitch: tl.tensor,
    factor: tl.tensor,
    flat: tl.tensor,
    size: tl.tensor,
    KIND: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """
    Adds up the senders' floating-point values, each times `factor`, and writes the sums to `flat` as `DTYPE`.

    Each of the `senders` ranks has sent `size` values of the type `KIND`. `KIND` and `DTYPE` are each `FLOAT32`,
    `BFLOAT16` or `FLOAT16`. The Triton programs along the grid's second axis share the work. The first sender's values
    start at `records`, and each further sender's lie `pitch` bytes later.
    """
    first = tl.program_id(1) * WINDOW
    while first < size:
        places = first + tl.arange(0, WINDOW)
        total = load(records, places, places < size, KIND) * factor
        sender = 1
        while sender < senders:
            total += load(records + sender * pitch, places, places < size, KIND) * factor
            sender += 1
        store(flat, places, total, places < size, DTYPE)
        first += tl.num_programs(1) * WINDOW
