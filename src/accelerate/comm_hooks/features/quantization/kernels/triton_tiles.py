"""
The wire format in Triton, one tile at a time. A program takes its tile through all passes, which meet in the L2 cache.

Decoding must give the bits that `torch_ops` gives, so these must be compiled without fused multiply-add. bfloat16 is
rounded with integers, because Triton's interpreter would truncate it. Loops use `while`, because with NumPy 2.4
the interpreter of Triton 3.6 cannot take a `range` of tensors.
"""

import triton
import triton.language as tl

from .. import wire_format as wire


# Kernels may read only globals of this type.
QUANTIZED, FLOAT32, BFLOAT16, FLOAT16 = (tl.constexpr(kind) for kind in range(4))
_SCALE_SHIFT, _SCALE_BIAS, _TINY = map(tl.constexpr, (wire.SCALE_SHIFT, wire.SCALE_BIAS, wire.TINY))
_FRACTION_BITS, _DITHER_BITS = map(tl.constexpr, (wire.FRACTION_BITS, wire.DITHER_BITS))
_ROTATED_NORM, _DEVIATION_BITS = map(tl.constexpr, (wire.ROTATED_NORM, wire.DEVIATION_BITS))
_GOLDEN, _MIX_FIRST, _MIX_SECOND = map(tl.constexpr, (wire.GOLDEN, wire.MIX_FIRST, wire.MIX_SECOND))
_HALF_A_SCALE, _HALF_A_DITHER = map(tl.constexpr, (1 << wire.SCALE_SHIFT - 1, 1 << wire.DITHER_BITS - 1))
_FRACTION_ONE = tl.constexpr(1 << wire.FRACTION_BITS)
# What a program holds at once: rows by columns while it finds scales, and values otherwise.
_HEIGHT, _WIDTH, _VALUES = map(tl.constexpr, (32, 256, 4096))


@triton.jit
def _typed(pointer: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == FLOAT32:
        return pointer.to(tl.pointer_type(tl.float32))
    elif KIND == BFLOAT16:
        return pointer.to(tl.pointer_type(tl.int16))
    else:
        return pointer.to(tl.pointer_type(tl.float16))


@triton.jit
def _load(pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    values = tl.load(_typed(pointer, KIND) + offsets, mask, other=0)
    if KIND == BFLOAT16:
        return (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        return values.to(tl.float32)


@triton.jit
def _store(pointer: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor, KIND: tl.constexpr) -> None:
    if KIND == BFLOAT16:
        bits = values.to(tl.int32, bitcast=True)
        nearest = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        tl.store(_typed(pointer, KIND) + offsets, nearest.to(tl.int16), mask)
    else:
        tl.store(_typed(pointer, KIND) + offsets, values, mask)


@triton.jit
def _mix(words: tl.tensor) -> tl.tensor:
    """Hashes the low 32 bits of int64 values."""
    words = words & 0xFFFFFFFF
    words = (words ^ words >> 16) * _MIX_FIRST & 0xFFFFFFFF
    words = (words ^ words >> 13) * _MIX_SECOND & 0xFFFFFFFF
    return words ^ words >> 16


@triton.jit
def _draws(seed: tl.tensor, positions: tl.tensor) -> tl.tensor:
    return _mix(seed + positions.to(tl.int64) * _GOLDEN)


@triton.jit
def _signs(draws: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    return (1 - 2 * (draws >> BIT & 1)).to(tl.int32)[:, None]


@triton.jit
def _inverse(scales: tl.tensor) -> tl.tensor:
    return 1.0 / tl.maximum(scales, _TINY)


@triton.jit
def _scale_codes(mean_sizes: tl.tensor, mean_squares: tl.tensor) -> tl.tensor:
    bits = (tl.maximum(mean_sizes, _TINY) * tl.sqrt(mean_squares)).to(tl.int32, bitcast=True)
    nearest = (bits + _HALF_A_SCALE >> _SCALE_SHIFT) - _SCALE_BIAS
    return tl.where(mean_sizes > 0, tl.minimum(tl.maximum(nearest, 1), 255), 0).to(tl.uint8)


@triton.jit
def _scales(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    codes = tl.load(pointers, mask, other=0).to(tl.int32)
    return tl.where(codes != 0, codes + _SCALE_BIAS << _SCALE_SHIFT, 0).to(tl.float32, bitcast=True)


@triton.jit
def _hadamard(blocks: tl.tensor) -> tl.tensor:
    """Transforms each column of 256 integers. Every stage pairs neighbours, and moves the differences to the end."""
    COUNT: tl.constexpr = blocks.shape[1]
    rows = tl.trans(blocks)
    for _ in tl.static_range(8):
        even, odd = tl.split(tl.reshape(rows, (COUNT, 128, 2)))
        rows = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (COUNT, 256))
    return tl.trans(rows)


@triton.jit
def _peak_and_mantissas(
    flat: tl.tensor, rows: tl.tensor, columns: tl.tensor, stride: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The bits of the largest magnitude, and the sum of the mantissas."""
    peaks, sums = tl.zeros((_HEIGHT, _WIDTH), tl.int32), tl.zeros((_HEIGHT, _WIDTH), tl.int32)
    top = 0
    while top < rows:
        left = 0
        while left < columns:
            i, j = top + tl.arange(0, _HEIGHT)[:, None], left + tl.arange(0, _WIDTH)[None, :]
            bits = _load(flat, i * stride + j, (i < rows) & (j < columns), DTYPE).to(tl.int32, bitcast=True)
            peaks, sums = tl.maximum(peaks, bits & 0x7FFFFFFF), sums + (bits & 0x7FFFFF)
            left += _WIDTH
        top += _HEIGHT
    return tl.max(peaks), tl.sum(sums.to(tl.int64))


@triton.jit
def _find_means(
    flat: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    gain: tl.tensor,
    means: tl.tensor,
    codes: tl.tensor,
    PASS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """
    One of four passes: the mean magnitudes of rows and of columns, then their mean squares, which give the `codes`.
    `means` holds the results of the first three.
    """
    BY_ROW: tl.constexpr = PASS % 2 == 0
    OUTER: tl.constexpr = _HEIGHT if BY_ROW else _WIDTH
    INNER: tl.constexpr = _WIDTH if BY_ROW else _HEIGHT
    lines, length = rows if BY_ROW else columns, columns if BY_ROW else rows
    first = 0
    while first < lines:
        totals = tl.zeros((_HEIGHT, _WIDTH), tl.float32)
        start = 0
        while start < length:
            i = (first if BY_ROW else start) + tl.arange(0, _HEIGHT)[:, None]
            j = (start if BY_ROW else first) + tl.arange(0, _WIDTH)[None, :]
            sizes = tl.abs(_load(flat, i * stride + j, (i < rows) & (j < columns), DTYPE)) * gain
            if PASS >= 1:
                sizes *= _inverse(tl.load(means + i, i < rows, other=1))
            if PASS >= 2:
                sizes *= _inverse(tl.load(means + rows + j, j < columns, other=1))
                sizes *= sizes
            if PASS == 3:
                sizes *= _inverse(tl.load(means + rows + columns + i, i < rows, other=1))
            totals += sizes
            start += INNER
        line = first + tl.arange(0, OUTER)
        place, mean = line if BY_ROW else rows + line, tl.sum(totals, 1 if BY_ROW else 0) / length.to(tl.float32)
        if PASS < 3:
            tl.store(means + place + (rows + columns) * (PASS // 2), mean, line < lines)
        if PASS >= 2:
            tl.store(codes + place, _scale_codes(tl.load(means + place, line < lines, other=0), mean), line < lines)
        first += OUTER
    tl.debug_barrier()


@triton.jit
def _round_stochastically(
    blocks: tl.tensor, seed: tl.tensor, numbers: tl.tensor, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    LENGTH: tl.constexpr = blocks.shape[0]
    HALF: tl.constexpr = 1 << BITS - 1
    peaks = tl.maximum(tl.max(tl.abs(blocks), 0), _TINY)
    # Upwards, so that no value passes the last level.
    steps = (peaks / (HALF - 1)).to(tl.int32, bitcast=True) + 0x100FF >> 16
    gains = 1.0 / (steps << 16).to(tl.float32, bitcast=True) * _FRACTION_ONE
    by_entry = (_draws(seed, tl.arange(0, LENGTH)) >> 32 - _FRACTION_BITS).to(tl.int32)
    by_block = (_draws(seed, numbers + LENGTH) >> 32 - _FRACTION_BITS).to(tl.int32)
    dither = by_entry[:, None] + by_block[None, :] & _FRACTION_ONE - 1
    return steps, ((blocks * gains[None, :]).to(tl.int32) + dither >> _FRACTION_BITS) + HALF


@triton.jit
def _rotate_and_round(blocks: tl.tensor, seed: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    HALF: tl.constexpr = 1 << BITS - 1
    draws = _draws(seed, tl.arange(0, 256))
    squares = tl.sum(blocks * blocks, 0)
    gains = _inverse(tl.sqrt(squares)) * _ROTATED_NORM
    whole = (blocks * (gains * 65536.0)[None, :]).to(tl.int32) + (draws >> 2 & 0xFFFF).to(tl.int32)[:, None] >> 16
    rotated = _hadamard((_hadamard(whole * _signs(draws, 0)) + 8 >> 4) * _signs(draws, 1))
    dither = ((draws >> 32 - _DITHER_BITS) - _HALF_A_DITHER).to(tl.int32)[:, None]
    codes = tl.minimum(tl.maximum((rotated + dither >> _DEVIATION_BITS) + HALF, 0), 2 * HALF - 1)
    overlaps = tl.maximum(tl.sum((2 * codes - (2 * HALF - 1)) * rotated, 0), 1)
    steps = (squares * gains / (16 * overlaps).to(tl.float32)).to(tl.int32, bitcast=True)
    return steps + (seed & 0xFFFF).to(tl.int32) >> 16, codes


@triton.jit
def encode_quantized(
    flat: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    key: tl.tensor,
    record: tl.tensor,
    means: tl.tensor,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Writes the `record` of the tile that starts at `flat`. `means` is room for two floats a row and one a column."""
    BITS: tl.constexpr = FORMAT % 16
    BLOCK: tl.constexpr = FORMAT // 32
    BYTES: tl.constexpr = BLOCK * BITS // 8
    GROUP: tl.constexpr = _VALUES // BLOCK
    count = tl.cdiv(rows * columns, BLOCK)
    steps, codes = record + 8 + BYTES * count, record + 8 + (BYTES + 2) * count
    end = 8 + (BYTES + 2) * count + rows + columns
    tl.store(record + end + tl.arange(0, 8), 0, tl.arange(0, 8) < (-end & 7))
    peak, mantissas = _peak_and_mantissas(flat, rows, columns, stride, DTYPE)
    unit = tl.minimum(tl.maximum(peak & 0xFF << 23, 1 << 23), 253 << 23)
    seed = _mix(_mix(key) + mantissas)
    header = record.to(tl.pointer_type(tl.int32))
    tl.store(header, tl.where(peak < 0xFF << 23, unit, 0x7FC00000))
    tl.store(header + 1, seed.to(tl.int32))
    # Under a unit of NaN, the rest of the record may hold anything.
    if peak < 0xFF << 23:
        gain = ((254 << 23) - unit).to(tl.float32, bitcast=True)
        for PASS in tl.static_range(4):
            _find_means(flat, rows, columns, stride, gain, means, codes, PASS, DTYPE)
        first = 0
        while first < count:
            numbers = first + tl.arange(0, GROUP)
            places = tl.arange(0, BLOCK)[:, None] * count + numbers[None, :]
            i, j, inside = places // columns, places % columns, (numbers < count)[None, :] & (places < rows * columns)
            gains = _inverse(_scales(codes + i, inside)) * _inverse(_scales(codes + rows + j, inside))
            blocks = _load(flat, i * stride + j, inside, DTYPE) * gain * tl.maximum(gains, 1.0)
            if FORMAT & 16:
                step_bits, levels = _rotate_and_round(blocks, seed, BITS)
            else:
                step_bits, levels = _round_stochastically(blocks, seed, numbers, BITS)
            shifts = BITS * tl.arange(0, 8 // BITS)[:, None, None]
            packed = tl.sum(tl.reshape(levels, (8 // BITS, BYTES, GROUP)) << shifts, 0).to(tl.uint8)
            bytes_at = tl.arange(0, BYTES)[:, None] * count + numbers[None, :]
            tl.store(record + 8 + bytes_at, packed, (numbers < count)[None, :])
            tl.store(_typed(steps, BFLOAT16) + numbers, step_bits.to(tl.int16), numbers < count)
            first += GROUP


@triton.jit
def decode_quantized(
    records: tl.tensor,
    senders: tl.tensor,
    pitch: tl.tensor,
    factor: tl.tensor,
    flat: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Fills the tile from records that lie `pitch` bytes apart. The programs along the second axis share the work."""
    BITS: tl.constexpr = FORMAT % 16
    BLOCK: tl.constexpr = FORMAT // 32
    BYTES: tl.constexpr = BLOCK * BITS // 8
    GROUP: tl.constexpr = _VALUES // BLOCK
    count, entries = tl.cdiv(rows * columns, BLOCK), tl.arange(0, BLOCK)
    first = tl.program_id(1) * GROUP
    while first < count:
        numbers = first + tl.arange(0, GROUP)
        places = entries[:, None] * count + numbers[None, :]
        i, j, inside = places // columns, places % columns, (numbers < count)[None, :] & (places < rows * columns)
        bytes_at = (entries % BYTES)[:, None] * count + numbers[None, :]
        total = tl.zeros((BLOCK, GROUP), tl.float32)
        sender = 0
        while sender < senders:
            record = records + sender * pitch
            steps, codes = record + 8 + BYTES * count, record + 8 + (BYTES + 2) * count
            packed = tl.load(record + 8 + bytes_at, (numbers < count)[None, :], other=0).to(tl.int32)
            levels = packed >> (BITS * (entries // BYTES))[:, None] & (1 << BITS) - 1
            if FORMAT & 16:
                draws = _draws(tl.load(record.to(tl.pointer_type(tl.int32)) + 1).to(tl.int64), entries)
                levels = _hadamard(_hadamard(2 * levels - ((1 << BITS) - 1)) * _signs(draws, 1)) * _signs(draws, 0)
            else:
                levels -= 1 << BITS - 1
            gains = _load(steps, numbers, numbers < count, BFLOAT16) * (tl.load(_typed(record, FLOAT32)) * factor)
            scales = tl.minimum(_scales(codes + i, inside) * _scales(codes + rows + j, inside), 1.0)
            values = levels.to(tl.float32) * gains[None, :] * scales
            # Adding to zero would lose the sign of a zero.
            total = tl.where(sender == 0, values, total + values)
            sender += 1
        _store(flat, i * stride + j, total, inside, DTYPE)
        first += tl.num_programs(1) * GROUP


@triton.jit
def encode_cast(flat: tl.tensor, size: tl.tensor, record: tl.tensor, KIND: tl.constexpr, DTYPE: tl.constexpr) -> None:
    first = 0
    while first < size:
        places = first + tl.arange(0, _VALUES)
        _store(record, places, _load(flat, places, places < size, DTYPE), places < size, KIND)
        first += _VALUES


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
    first = tl.program_id(1) * _VALUES
    while first < size:
        places = first + tl.arange(0, _VALUES)
        total = _load(records, places, places < size, KIND) * factor
        sender = 1
        while sender < senders:
            total += _load(records + sender * pitch, places, places < size, KIND) * factor
            sender += 1
        _store(flat, places, total, places < size, DTYPE)
        first += tl.num_programs(1) * _VALUES
