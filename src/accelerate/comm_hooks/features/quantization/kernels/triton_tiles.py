"""
Rounds, packs and decodes a tile's blocks in Triton. The programs along the grid's second axis share them.

Decoding must give the bits that `torch_ops` gives, so it must be compiled without fused multiply-add.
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
    return 1 - 2 * (draws >> BIT & 1).to(tl.int32)[:, None]


@triton.jit
def _hadamard(blocks: tl.tensor) -> tl.tensor:
    """
    Transforms each column of 256 whole numbers, by two products with the Hadamard matrix of order 16. float16 holds a
    decoder's numbers exactly: they stay under 2,048, or under 4,096 once they are even. It may round an encoder's.
    """
    COUNT: tl.constexpr = blocks.shape[1]
    shared = tl.arange(0, 16)[:, None] & tl.arange(0, 16)[None, :]
    matrix = (1 - 2 * (0x6996 >> shared & 1)).to(tl.float16)
    for _ in tl.static_range(2):
        product = tl.dot(matrix, tl.reshape(blocks.to(tl.float16), (16, 16 * COUNT)))
        blocks = tl.reshape(tl.permute(tl.reshape(product, (16, 16, COUNT)), (1, 0, 2)), (256, COUNT))
    return blocks


@triton.jit
def _round_stochastically(
    blocks: tl.tensor, seed: tl.tensor, numbers: tl.tensor, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    LENGTH: tl.constexpr = blocks.shape[0]
    HALF: tl.constexpr = 1 << BITS - 1
    peaks = tl.maximum(tl.max(tl.abs(blocks), 0), TINY)
    # Upwards, so that no value passes the last level.
    steps = (peaks / (HALF - 1)).to(tl.int32, bitcast=True) + 0x100FF >> 16
    gains = 1.0 / (steps << 16).to(tl.float32, bitcast=True) * _FRACTION_ONE
    # The fractions lie in the top bits, where their sum wraps by itself.
    SPARE: tl.constexpr = 32 - _FRACTION_BITS
    by_entry, by_block = draw(seed, tl.arange(0, LENGTH)), draw(seed, numbers + LENGTH) >> SPARE << SPARE
    dither = (by_entry[:, None] + by_block[None, :] >> SPARE).to(tl.int32)
    return steps, ((blocks * gains[None, :]).to(tl.int32) + dither >> _FRACTION_BITS) + HALF


@triton.jit
def _rotate_and_round(blocks: tl.tensor, seed: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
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
    Adds zero, which the compiler cannot tell. It would keep what follows from `value` in registers for a whole loop
    over `counter`, one for each of a thread's values, and run out of them.
    """
    return value + (counter >> 30)


@triton.jit
def _places(numbers: tl.tensor, count: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    """`entry * count + number`, summed so that a thread needs one instruction for each of its entries."""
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
    For each entry of the blocks `numbers`: its row, its column and its offset counted from 1, and whether it is in the
    tile. The others stand for the last value, so that their loads need no mask.
    """
    places = _places(numbers + 1, count, BLOCK)
    inside = places <= tl.where(numbers < count, rows * columns, 0)[None, :]
    places = tl.minimum(places, rows * columns).to(tl.uint32)
    i = tl.umulhi(places, divider.to(tl.uint32)) >> (divider >> 32).to(tl.uint32)
    # Neighbouring blocks lie side by side, which the compiler cannot see through a division.
    GROUP: tl.constexpr = numbers.shape[0]
    i = tl.max_contiguous(i, [1, GROUP])
    j = tl.max_contiguous(places + i * (-columns).to(tl.uint32), [1, GROUP])
    return i, j, tl.max_contiguous(places + i * (stride - columns).to(tl.uint32), [1, GROUP]), inside


def divider_for(columns: int) -> int:
    """
    A shift and a 32-bit multiplier, with which `_locate` divides by `columns` in two instructions. The multiplier is
    rounded down, for which counting from 1 makes up.
    """
    shift = columns.bit_length() - 1
    return shift << 32 | ((1 << 32 + shift) - 1) // columns


@triton.jit
def sections(
    record: tl.tensor, rows: tl.tensor, columns: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The number of blocks, and where the record's steps and the codes of its scales start."""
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
    """Writes all of the tile's `record` but its scales, whose reciprocals are `gains`."""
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
    """Fills the tile from records that lie `pitch` bytes apart."""
    BITS: tl.constexpr = FORMAT % 16
    BLOCK: tl.constexpr = FORMAT // 32
    BYTES: tl.constexpr = BLOCK * BITS // 8
    GROUP: tl.constexpr = WINDOW // BLOCK
    tl.assume(senders > 0)
    count, first = tl.cdiv(rows * columns, BLOCK), tl.program_id(1) * GROUP
    while first < count:
        numbers = first + tl.arange(0, GROUP)
        i, j, offsets, inside = _locate(numbers, _opaque(count, first), rows, columns, stride, divider, BLOCK)
        # Adding to -0 keeps the sign of a zero.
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
                # As integers, a zero has no sign.
                levels = rotated.to(tl.int32) * _signs(draws, 0)
            else:
                levels -= 1 << BITS - 1
            gains = load(steps, numbers, numbers < count, BFLOAT16) * (tl.load(typed(record, FLOAT32)) * factor)
            by_row, by_column = tl.load(codes + i).to(tl.int32), tl.load(codes + (rows - 1) + j).to(tl.int32)
            scales = tl.minimum(scales_of(by_row) * scales_of(by_column), 1.0)
            # The code 0 makes it zero.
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
