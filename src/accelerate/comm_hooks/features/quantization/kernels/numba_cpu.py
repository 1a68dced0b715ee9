"""
Implements the quantizer for CPUs, as loops that numba compiles. The step numbers refer to `torch_ops.py`.

The loops take one tile (a piece of a gradient matrix) through all steps while the tile is in the CPU's cache. An array
named `blocks` has the shape `[block length, number of blocks]`, so each column is one block.

numba widens integers to 64 bits, and the loops vectorize only because they cast them back. Decoding must give exactly
the bits that `torch_ops` gives, so no decoding loop may use fast-math.
"""

from collections.abc import Callable
from functools import partial

import numba
import numpy
import torch
from numpy import float32, int16, int32, ndarray, uint8, uint16, uint32
from torch import Tensor

from ....codecs.tiles import TileTable
from .. import wire_format as wire


if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
    raise ImportError("NUMBA_DISABLE_JIT is set")

# numba's type stubs lack some of the options that are used below.
_njit: Callable = numba.njit
# For functions that only compiled code calls. They need no wrappers for Python, which take long to compile.
_loop: Callable = partial(_njit, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# For loops that add up floats. A sum vectorizes only if the compiler may reorder its terms.
_sum: Callable = partial(_loop, fastmath={"reassoc", "nsz"})


def kernel(signature: str) -> Callable[[Callable], Callable]:
    """
    Returns a decorator that compiles a function for `signature` at once. The compiled function releases the GIL.

    The machine code is cached on disk if numba finds a place where it may write.
    """

    def compile(function: Callable) -> Callable:
        try:
            return numba.njit(signature, nogil=True, error_model="numpy", cache=True)(function)
        except (RuntimeError, OSError):
            # numba can write its cache neither beside this file nor in the user's home.
            return numba.njit(signature, nogil=True, error_model="numpy")(function)

    return compile


@_loop
def _mix(word: int) -> int:
    """Hashes the low 32 bits of `word` with MurmurHash3's finalizer."""
    word &= 0xFFFFFFFF
    word = (word ^ word >> 16) * wire.MIX_FIRST & 0xFFFFFFFF
    word = (word ^ word >> 13) * wire.MIX_SECOND & 0xFFFFFFFF
    return word ^ word >> 16


@_loop
def _draw(seed: int, position: int) -> int:
    """Returns the random 32-bit word at `position` in the sequence that `seed` defines."""
    return _mix(seed + position * wire.GOLDEN)


@_loop
def _sign(seed: int, position: int, bit: int) -> int16:
    """
    Returns 1 or -1: -1 if bit number `bit` is set in the random word at `position` of the sequence that `seed`
    defines.
    """
    return int16(1 - 2 * (_draw(seed, position) >> bit & 1))


@_loop
def _inverse(scale: float32) -> float32:
    """Returns `1 / scale`. A scale below `TINY` counts as `TINY`, so that the result is finite."""
    return float32(1) / max(scale, float32(wire.TINY))


@_loop
def _at_least_one(gain: float32) -> float32:
    return gain if gain > float32(1) else float32(1)


@_loop
def _at_most_one(scale: float32) -> float32:
    return scale if scale < float32(1) else float32(1)


@_loop
def _scale_code(mean_size: float32, mean_square: float32) -> uint8:
    """
    Returns the scale factor of one row or column of a matrix, `mean_size * sqrt(mean_square)`, rounded to a byte.

    `mean_size` is the mean magnitude, and `mean_square` the mean square after dividing by that magnitude. The byte `k`
    stands for `(1 + (k % 4) / 4) * 2 ** (k // 4 - 48)`. The byte is 0 only if `mean_size` is zero.
    """
    scale = max(mean_size, float32(wire.TINY)) * numpy.sqrt(mean_square)
    nearest = (float32(scale).view(int32) + (1 << wire.SCALE_SHIFT - 1) >> wire.SCALE_SHIFT) - wire.SCALE_BIAS
    return uint8(min(max(int(nearest), 1), 255) if mean_size > 0 else 0)


@_loop
def _scale(code: uint8) -> float32:
    """
    Returns the scale factor of a row or column that the byte `code` stands for.

    That is `(1 + (code % 4) / 4) * 2 ** (code // 4 - 48)`, except that 0 stands for zero.
    """
    return int32((code + wire.SCALE_BIAS << wire.SCALE_SHIFT) * (code != 0)).view(float32)


@_sum
def _mean_sizes(tile: ndarray, gain: float32, means: ndarray) -> None:
    """Multiplies `tile` in place by `gain`, and writes the mean magnitude of each row into `means`."""
    rows, columns = tile.shape
    for i in range(rows):
        total = float32(0)
        for j in range(columns):
            tile[i, j] *= gain
            total += abs(tile[i, j])
        means[i] = total / float32(columns)


@_sum
def _mean_squares(tile: ndarray, row_gains: ndarray, column_gains: ndarray, means: ndarray) -> None:
    """Writes into `means[i]` the mean over `j` of `(tile[i, j] * row_gains[i] * column_gains[j]) ** 2`."""
    rows, columns = tile.shape
    for i in range(rows):
        total, gain = float32(0), row_gains[i]
        for j in range(columns):
            total += _square(tile[i, j], gain, column_gains[j])
        means[i] = total / float32(columns)


@_loop
def _square(value: float32, row_gain: float32, column_gain: float32) -> float32:
    balanced = value * row_gain * column_gain
    return balanced * balanced


@_loop
def _gather(words: ndarray, offset: int, stride: int, tile: ndarray) -> tuple[int32, uint32]:
    """
    Copies one tile (a piece of a gradient matrix) out of a flat float32 tensor, whose bits are `words`, into the
    contiguous array `tile`.

    The tile starts at `offset`, and its rows lie `stride` values apart. Returns the bits of the tile's largest
    magnitude, and the sum of all mantissas, which goes into the random seed.
    """
    rows, columns = tile.shape
    peak, mantissas = int32(0), uint32(0)
    for i in range(rows):
        source = words[offset + i * stride :]
        for j in range(columns):
            tile[i, j] = source[j]
            peak = max(peak, int32(source[j] & 0x7FFFFFFF))
            mantissas = uint32(mantissas + uint32(source[j] & 0x7FFFFF))
    return peak, mantissas


@_loop
def _balance(tile: ndarray, unit: float32, row_codes: ndarray, column_codes: ndarray) -> None:
    """
    Rescales the matrix `tile` in place, so that all its rows and columns have a similar size. These are steps 2 and 3
    of the algorithm in `torch_ops.py`.

    Each value is divided by `unit`, a power of two near the largest magnitude, and by `min(row scale * column scale,
    1)`. The scales are computed here and written into `row_codes` and `column_codes`, as one byte each. Each pass over
    the tile ends before the next pass begins, so that the CPU never stalls on the division of a sum that it has just
    computed.
    """
    rows, columns = tile.shape
    by_row, by_column = numpy.empty((3, rows), float32), numpy.zeros((3, columns), float32)
    row_means, row_gains, row_squares = by_row[0], by_row[1], by_row[2]
    column_means, column_gains, column_squares = by_column[0], by_column[1], by_column[2]
    _mean_sizes(tile, float32(1) / unit, row_means)
    for i in range(rows):
        row_gains[i] = gain = _inverse(row_means[i])
        for j in range(columns):
            column_means[j] += abs(tile[i, j]) * gain
    for j in range(columns):
        column_means[j] /= float32(rows)
        column_gains[j] = _inverse(column_means[j])
    _mean_squares(tile, row_gains, column_gains, row_squares)
    for i in range(rows):
        row_codes[i] = _scale_code(row_means[i], row_squares[i])
    for i in range(rows):
        gain, weight = row_gains[i], _inverse(row_squares[i])
        for j in range(columns):
            column_squares[j] += _square(tile[i, j], gain, column_gains[j]) * weight
    for j in range(columns):
        column_codes[j] = _scale_code(column_means[j], column_squares[j] / float32(rows))
        column_gains[j] = _inverse(_scale(column_codes[j]))
    for i in range(rows):
        gain = _inverse(_scale(row_codes[i]))
        for j in range(columns):
            tile[i, j] *= _at_least_one(gain * column_gains[j])


@_loop
def _round_stochastically(blocks: ndarray, bits: int, seed: int, steps: ndarray, codes: ndarray) -> None:
    """
    Rounds each value of `blocks` up or down at random, to a multiple of its block's step size. This is step 5 of the
    algorithm in `torch_ops.py`.

    Each column of `blocks` is a *block*: values that share a *step size*, the spacing of the levels to which they are
    rounded. Writes each block's step size into `steps`, as the bits of a bfloat16. Writes each value's multiple into
    `codes`, with `2 ** (bits - 1)` added so that no code is negative.
    """
    length, count = blocks.shape
    half = int32(1 << bits - 1)
    peaks, gains, draws = numpy.zeros(count, int32), numpy.empty(count, float32), numpy.empty(count, int32)
    words = blocks.view(int32)
    for k in range(length):
        for b in range(count):
            peaks[b] = max(peaks[b], int32(words[k, b] & 0x7FFFFFFF))
    for b in range(count):
        peak = max(int32(peaks[b]).view(float32), float32(wire.TINY))
        steps[b] = float32(peak / float32(half - 1)).view(int32) + 0x100FF >> 16
        gains[b] = float32(1 << wire.FRACTION_BITS) / int32(steps[b] << 16).view(float32)
        draws[b] = _draw(seed, length + b) >> 32 - wire.FRACTION_BITS
    for k in range(length):
        draw = int32(_draw(seed, k) >> 32 - wire.FRACTION_BITS)
        for b in range(count):
            fixed = int32(int32(blocks[k, b] * gains[b]) + (draw + draws[b] & (1 << wire.FRACTION_BITS) - 1))
            codes[k, b] = (fixed >> wire.FRACTION_BITS) + half


@_loop
def _pack(codes: ndarray, bits: int, packed: ndarray) -> None:
    """
    Packs the integers `codes`, which take a byte each, into `packed` at `bits` bits each.

    `packed` must hold zeros beforehand. Entry `p` goes into byte `p % len(packed)`, shifted left by `bits * (p //
    len(packed))`. The loop shifts four bytes at a time. That is safe because no shifted code reaches into the
    neighboring byte.
    """
    words = packed.view(uint32)
    planes = codes.view(uint32).reshape(8 // bits, len(words))
    for plane in range(len(planes)):
        for j in range(len(words)):
            words[j] |= planes[plane, j] << (bits * plane & 7)


@_loop
def _butterflies(a: ndarray, b: ndarray, c: ndarray, d: ndarray) -> None:
    """Applies the 4 by 4 Hadamard matrix in place to `(a[j], b[j], c[j], d[j])`, for every `j`."""
    for j in range(len(a)):
        first, second, third, fourth = int16(a[j] + b[j]), int16(a[j] - b[j]), int16(c[j] + d[j]), int16(c[j] - d[j])
        a[j], b[j], c[j], d[j] = first + third, second + fourth, first - third, second - fourth


@_loop
def _hadamard(flat: ndarray, count: int) -> None:
    """
    Applies an unnormalized Hadamard transform in place to each of the `count` blocks in `flat`.

    Entry `k` of block `b` is `flat[k * count + b]`. The length of a block must be a power of four.
    """
    gap = count
    while gap < len(flat):
        for start in range(0, len(flat), 4 * gap):
            rest = flat[start:]
            _butterflies(rest[:gap], rest[gap:], rest[2 * gap :], rest[3 * gap :])
        gap *= 4


@_loop
def _rotate_and_round(blocks: ndarray, spare: ndarray, bits: int, seed: int, steps: ndarray, codes: ndarray) -> None:
    """
    Rotates each block at random, and rounds each rotated value to one of `2**bits` levels. This is step 6 of the
    algorithm in `torch_ops.py`.

    Each column of `blocks` is a *block*: values that share a *step size*, the spacing of the levels to which they are
    rounded. The rotation is two rounds of random sign flips and a Hadamard transform. Writes each block's step size
    into `steps`, as the bits of a bfloat16, and the number of each value's level into `codes`. `spare` is scratch
    memory with as many values as `blocks`.
    """
    length, count = blocks.shape
    half, rotated = int16(1 << bits - 1), spare.reshape(length, count)
    squares, gains, overlaps = numpy.zeros(count, float32), numpy.empty(count, float32), numpy.zeros(count, int32)
    for k in range(length):
        for b in range(count):
            squares[b] += blocks[k, b] * blocks[k, b]
    for b in range(count):
        gains[b] = _inverse(numpy.sqrt(squares[b])) * float32(wire.ROTATED_NORM)
    for k in range(length):
        sign, fraction = _sign(seed, k, 0), int32(_draw(seed, k) >> 2 & 0xFFFF)
        for b in range(count):
            rotated[k, b] = int16(int32(int32(blocks[k, b] * gains[b] * float32(0x10000)) + fraction) >> 16) * sign
    _hadamard(spare, count)
    for k in range(length):
        sign = _sign(seed, k, 1)
        for b in range(count):
            rotated[k, b] = int16(int16(rotated[k, b] + 8) >> 4) * sign
    _hadamard(spare, count)
    top = int16(2 * half - 1)
    for k in range(length):
        dither = int16((_draw(seed, k) >> 32 - wire.DITHER_BITS) - (1 << wire.DITHER_BITS - 1))
        for b in range(count):
            code = min(max(int16((int16(rotated[k, b] + dither) >> wire.DEVIATION_BITS) + half), int16(0)), top)
            overlaps[b] += int16(2 * code - top) * rotated[k, b]
            codes[k, b] = code
    for b in range(count):
        word = float32(squares[b] * gains[b] / float32(16 * max(overlaps[b], 1))).view(int32)
        steps[b] = word + (seed & 0xFFFF) >> 16


@_loop
def _fields(record: ndarray, rows: int, columns: int, bits: int, block: int) -> tuple[ndarray, ...]:
    """
    Returns views of the fields of one quantized matrix of `rows` by `columns` values, whose bytes are at the start of
    `record`.

    The five views are the header (a scale factor for the whole matrix, and the random seed), a step size for each
    group of `block` values, the row scales, the column scales, and the quantized values at `bits` bits each.
    `wire_format.py` describes the layout.
    """
    count, height = (rows * columns + block - 1) // block, block * bits // 8
    scales = record[8 + (height + 2) * count :]
    packed = record[8 : 8 + height * count]
    steps = record[8 + height * count : 8 + (height + 2) * count].view(uint16)
    return record[:8].view(uint32), steps, scales[:rows], scales[rows : rows + columns], packed


@_loop
def _largest_tile(table: ndarray) -> int:
    """
    Returns the number of values in the largest tile of `table`.

    Each row of `table` describes one tile (a piece of a gradient matrix) as `(offset, rows, columns, row stride,
    number for its random seed, first byte in the message)`.
    """
    largest = 0
    for index in range(len(table)):
        largest = max(largest, table[index, 1] * table[index, 2])
    return largest


@kernel("void(int64, int64, boolean, int32[::1], int64[:, ::1], uint8[::1], int64)")
def _encode(bits: int, block: int, rotates: bool, words: ndarray, table: ndarray, payload: ndarray, salt: int) -> None:
    """
    Quantizes parts of a flat float32 tensor, whose bits are `words`, and writes the encoded bytes into `payload`.

    Each row of `table` describes one tile (a piece of a gradient matrix) as `(offset, rows, columns, row stride,
    number for its random seed, first byte in the message)`. `bits`, `block` and `rotates` are the fields of `Format`:
    the bits for each value, the number of values that share a step size, and whether those values are rotated at
    random before rounding. `salt` goes into the random seeds, and differs between the sending ranks.
    """
    room = _largest_tile(table) + block
    values, spare, codes = numpy.empty(room, float32), numpy.empty(room, int16), numpy.empty(room, uint8)
    for index in range(len(table)):
        offset, rows, columns, stride, key, start = table[index]
        header, steps, row_codes, column_codes, packed = _fields(payload[start:], rows, columns, bits, block)
        size, padded = rows * columns, len(steps) * block
        end = 8 + 2 * len(steps) + rows + columns + packed.size
        record = payload[start : start + (end + 7) // 8 * 8]
        for j in range(len(record)):
            record[j] = 0
        tile = values[:size].reshape(rows, columns)
        peak, mantissas = _gather(words, offset, stride, tile.view(int32))
        # A tile with an inf or a NaN gets the unit NaN, and so decodes to NaN everywhere.
        if peak >= 0xFF << 23:
            header[0] = 0x7FC00000
            continue
        header[0] = unit = min(max(peak & 0xFF << 23, 1 << 23), 253 << 23)
        header[1] = seed = _mix(_mix(key + salt) + mantissas)
        _balance(tile, int32(unit).view(float32), row_codes, column_codes)
        for j in range(size, padded):
            values[j] = 0
        blocks = values[:padded].reshape(block, len(steps))
        if rotates:
            _rotate_and_round(blocks, spare[:padded], bits, seed, steps, codes[:padded].reshape(blocks.shape))
        else:
            _round_stochastically(blocks, bits, seed, steps, codes[:padded].reshape(blocks.shape))
        _pack(codes[:padded], bits, packed)


@_loop
def _unpack(packed: ndarray, bits: int, gain: int, offset: int, levels: ndarray) -> None:
    """
    Unpacks integers of `bits` bits each from `packed`, and writes `gain * integer - offset` into `levels`.

    The lowest `bits` bits of all bytes come first, then the next `bits` bits of all bytes, and so on.
    """
    planes = levels.reshape(8 // bits, len(packed))
    for plane in range(len(planes)):
        for j in range(len(packed)):
            planes[plane, j] = (uint16(packed[j]) >> (bits * plane & 7) & (1 << bits) - 1) * gain - offset


@_loop
def _flip_signs(blocks: ndarray, seed: int, bit: int) -> None:
    """
    Multiplies each row `k` of `blocks` in place by a random sign, 1 or -1.

    The sign comes from bit number `bit` of word `k` in the random sequence that `seed` defines.
    """
    for k in range(len(blocks)):
        if _sign(seed, k, bit) < 0:
            for b in range(blocks.shape[1]):
                blocks[k, b] = -blocks[k, b]


@_loop
def _read_levels(packed: ndarray, bits: int, rotates: bool, seed: int, count: int, levels: ndarray) -> None:
    """
    Unpacks a matrix's quantized values, of `bits` bits each, from `packed` into `levels` as signed integers.

    The values form `count` interleaved blocks. If `rotates` is true, the encoder has rotated each block with Hadamard
    transforms and random signs from `seed`, and this function undoes that rotation, up to a constant factor.
    """
    half = 1 << bits - 1
    _unpack(packed, bits, 2 if rotates else 1, 2 * half - 1 if rotates else half, levels)
    if rotates:
        for bit in (1, 0):
            _hadamard(levels, count)
            _flip_signs(levels.reshape(-1, count), seed, bit)


@kernel("void(int64, int64, boolean, uint8[:, ::1], int64[:, ::1], float32[::1], float32)")
def _decode(
    bits: int, block: int, rotates: bool, payloads: ndarray, table: ndarray, out: ndarray, factor: float32
) -> None:
    """
    Dequantizes each sending rank's message, a row of `payloads`, and writes the sum times `factor` into `out`.

    Each row of `table` describes one tile (a piece of a gradient matrix) as `(offset, rows, columns, row stride,
    number for its random seed, first byte in the message)`. Only those parts of the flat array `out` are written.
    `bits`, `block` and `rotates` are the fields of `Format`: the bits for each value, the number of values that share
    a step size, and whether those values are rotated at random before rounding.
    """
    spare = numpy.empty(_largest_tile(table) + block, int16)
    for index in range(len(table)):
        offset, rows, columns, stride, _, start = table[index]
        column_scales = numpy.empty(columns, float32)
        for sender in range(len(payloads)):
            record = payloads[sender][start:]
            header, steps, row_codes, column_codes, packed = _fields(record, rows, columns, bits, block)
            count, unit = len(steps), uint32(header[0]).view(float32) * factor
            _read_levels(packed, bits, rotates, numpy.int64(header[1]), count, spare[: count * block])
            # Value `p` belongs to block `p % count`. The list of the blocks' factors is repeated, so that each row
            # reads one contiguous slice of the list, whichever block the row starts in.
            repeated = numpy.empty(count + columns, float32)
            for b in range(count):
                repeated[b] = int32(steps[b] << 16).view(float32) * unit
            for j in range(columns):
                repeated[count + j] = repeated[j]
                column_scales[j] = _scale(column_codes[j])
            for i in range(rows):
                row, scale = out[offset + i * stride :], _scale(row_codes[i])
                levels, gains = spare[i * columns :], repeated[i * columns % count :]
                for j in range(columns):
                    value = float32(levels[j]) * gains[j] * _at_most_one(scale * column_scales[j])
                    row[j] = row[j] + value if sender else value


def _alone(table: TileTable) -> ndarray:
    """
    Returns a one-row array for each tile (a piece of a gradient matrix) in `table`, which describes a contiguous copy
    of that tile to the compiled loops.

    The result has the shape `[tiles, 1, fields]`. Each row is the tile's row of `table.array`, with the offset set to
    0 and the row stride set to the tile's number of columns.
    """
    tables = table.array.copy()
    tables[:, 0], tables[:, 3] = 0, tables[:, 2]
    return tables[:, None]


def encode(format: wire.Format, values: Tensor, table: TileTable, payload: Tensor, salt: int) -> None:
    """
    Quantizes the tiles of the flat CPU tensor `values` into the bytes `payload`, as `torch_ops.encode` does.

    A tile is a piece of a gradient matrix, and `table` lists each tile's place in `values` and in `payload`. `salt`
    goes into the random seeds, and differs between the sending ranks. The compiled loops read only float32, so values
    of any other type are converted one tile at a time.
    """
    if values.dtype == torch.float32:
        _encode(*format, values.view(torch.int32).numpy(), table.array, payload.numpy(), salt)
        return
    for tile, alone in zip(table.tiles, _alone(table)):
        _encode(*format, tile.of(values).float().reshape(-1).view(torch.int32).numpy(), alone, payload.numpy(), salt)


def decode(format: wire.Format, payloads: Tensor, table: TileTable, out: Tensor, factor: float) -> None:
    """
    Decodes each sender's row of `payloads`, and writes the sum times `factor` into the tiles of `out`.

    A tile is a piece of a gradient matrix, and `table` lists each tile's place in the flat tensor `out` and in a row
    of `payloads`. The result has the same bits as that of `torch_ops.decode`. The compiled loops write only float32,
    so an `out` of any other type is converted one tile at a time.
    """
    if out.dtype == torch.float32:
        _decode(*format, payloads.numpy(), table.array, out.numpy(), factor)
        return
    for tile, alone in zip(table.tiles, _alone(table)):
        values = out.new_empty(tile.size, dtype=torch.float32)
        _decode(*format, payloads.numpy(), alone, values.numpy(), factor)
        if out.dtype == torch.float16:
            values.clamp_(-wire.FLOAT16_MAX, wire.FLOAT16_MAX)
        tile.of(out).copy_(values.view(tile.rows, tile.columns))
