"""
Finds a tile's unit and scales in Triton, in three stages. Each stage needs the whole result of the one before.

Programs share a tile by strips of rows. A strip's sums go to scratch memory and are added in order, so the result does
not depend on how many programs there are.
"""

import triton
import triton.language as tl

from .triton_values import WINDOW, as_float, inverse, scale_codes, scales_of, typed


_LARGEST_FLOAT = tl.constexpr(3.4e38)
# Strips or columns that a program adds up at once: one for each thread.
_LINES = tl.constexpr(256)


def scratch_floats(rows, columns, strips):  # type: ignore[no-untyped-def]  # Numbers, or arrays of them.
    """The room that `_sections` divides."""
    return 2 * (rows + columns + strips + strips * columns)


@triton.jit
def _sections(scratch: tl.tensor, rows: tl.tensor, columns: tl.tensor, strips: tl.tensor) -> tuple[tl.tensor, ...]:
    """After the gains of rows and columns come the rows' sums, the columns' means, and then each strip's results."""
    row_sums = scratch + rows + columns
    column_means = row_sums + rows
    sizes = column_means + columns
    squares = sizes + strips * columns
    return row_sums, column_means, sizes, squares, (squares + strips * columns).to(tl.pointer_type(tl.int32))


@triton.jit
def _gain_of(peak: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The bits of the unit, and its reciprocal."""
    unit = tl.minimum(tl.maximum(peak & 0xFF << 23, 1 << 23), 253 << 23)
    return unit, ((254 << 23) - unit).to(tl.float32, bitcast=True)


@triton.jit
def _times(gain: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """Saves a multiplication for each value. Only a line of zeros or of denormal values reaches the limit."""
    return tl.minimum(gain * weights, _LARGEST_FLOAT)


@triton.jit
def _row_starts(tile: tl.tensor, rows: tl.tensor, stride: tl.tensor, i: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rows past the end repeat the last one, and so do columns in `_window`. That is cheaper than a mask."""
    return (typed(tile, DTYPE) + tl.minimum(i, rows - 1) * stride)[:, None]


@triton.jit
def _window(starts: tl.tensor, columns: tl.tensor, j: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return as_float(tl.load(starts + tl.max_contiguous(tl.minimum(j, columns - 1), j.shape[0])[None, :]), DTYPE)


@triton.jit
def _sum_columns(
    starts: tl.tensor,
    columns: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    SQUARES: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Writes a strip's sums of the magnitudes, or of the squares, with each row times its weight."""
    WIDTH: tl.constexpr = WINDOW // starts.shape[0]
    left = 0
    while left < columns:
        j = left + tl.arange(0, WIDTH)
        values = _window(starts, columns, j, DTYPE)
        if SQUARES:
            terms = (values * weights) * (values * weights)
        else:
            terms = tl.abs(values) * weights
        tl.store(sums + j, tl.sum(terms, 0), j < columns)
        left += WIDTH


@triton.jit
def _spread(places: tl.tensor, values: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """
    Passes a value for each row through memory. The compiler would otherwise repeat what follows, or what came before,
    in every thread that holds a part of the row.
    """
    tl.debug_barrier()
    tl.store(places, values, inside)
    tl.debug_barrier()
    return tl.load(places, inside, other=0)


@triton.jit
def _mean_over_strips(
    sums: tl.tensor, j: tl.tensor, rows: tl.tensor, columns: tl.tensor, strips: tl.tensor
) -> tl.tensor:
    total = tl.zeros(j.shape, tl.float32)
    strip = 0
    while strip < strips:
        total += tl.load(sums + strip * columns + j, j < columns, other=0)
        strip += 1
    return total / rows.to(tl.float32)


@triton.jit
def _wrapping_sum(words: tl.tensor) -> tl.tensor:
    # The interpreter refuses a single number that overflows.
    return tl.sum(words.to(tl.int64)).to(tl.int32)


@triton.jit
def _peak_and_mantissas(by_strip: tl.tensor, strips: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The bits of the tile's largest magnitude, and the sum of its mantissas."""
    peaks, sums = tl.zeros((_LINES,), tl.int32), tl.zeros((_LINES,), tl.int32)
    first = 0
    while first < strips:
        strip = first + tl.arange(0, _LINES)
        peaks = tl.maximum(peaks, tl.load(by_strip + strip, strip < strips, other=0))
        sums += tl.load(by_strip + strips + strip, strip < strips, other=0)
        first += _LINES
    return tl.max(peaks), _wrapping_sum(sums)


@triton.jit
def sum_sizes(
    tile: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    scratch: tl.tensor,
    HEIGHT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """The first stage: the magnitudes' sums by row, and then by column. The unit is not known yet."""
    WIDTH: tl.constexpr = WINDOW // HEIGHT
    strip, strips = tl.program_id(1), tl.cdiv(rows, HEIGHT)
    row_sums, _, sizes, _, by_strip = _sections(scratch, rows, columns, strips)
    while strip < strips:
        i, totals = strip * HEIGHT + tl.arange(0, HEIGHT), tl.zeros((HEIGHT, WIDTH), tl.float32)
        peaks, mantissas = tl.zeros((HEIGHT // 16, WIDTH), tl.int32), tl.zeros((HEIGHT, WIDTH), tl.int32)
        starts = _row_starts(tile, rows, stride, i, DTYPE)
        left = 0
        while left < columns:
            j = left + tl.arange(0, WIDTH)
            bits = _window(starts, columns, j, DTYPE).to(tl.int32, bitcast=True)
            bits &= tl.where(j < columns, 0x7FFFFFFF, 0)[None, :]
            totals += bits.to(tl.float32, bitcast=True)
            # Over the rows that one thread holds, which leaves it one register.
            peaks = tl.maximum(peaks, tl.max(tl.reshape(bits, (16, HEIGHT // 16, WIDTH)), 0))
            mantissas += bits & 0x7FFFFF
            left += WIDTH
        peak = tl.max(peaks)
        tl.store(by_strip + strip, peak)
        tl.store(by_strip + strips + strip, _wrapping_sum(tl.sum(tl.where(i[:, None] < rows, mantissas, 0), 0)))
        # A sum that overflows is only a poorer first guess, which the squares put right.
        sums = tl.minimum(_spread(row_sums + i, tl.sum(totals, 1), i < rows), _LARGEST_FLOAT)
        gain = _gain_of(peak)[1]
        weights = _spread(scratch + i, _times(gain, inverse(sums * gain / columns.to(tl.float32))), i < rows)
        _sum_columns(starts, columns, weights[:, None], sizes + strip * columns, False, DTYPE)
        strip += tl.num_programs(1)


@triton.jit
def sum_squares(
    tile: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    scratch: tl.tensor,
    codes: tl.tensor,
    HEIGHT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """The second stage: the squares' sums by row, which give the rows' `codes` and gains, and then by column."""
    WIDTH: tl.constexpr = WINDOW // HEIGHT
    strip, strips = tl.program_id(1), tl.cdiv(rows, HEIGHT)
    row_sums, column_means, sizes, squares, by_strip = _sections(scratch, rows, columns, strips)
    peak = _peak_and_mantissas(by_strip, strips)[0]
    gain = _gain_of(peak)[1]
    # Each program of the tile writes the same means, and needs only its own writes.
    first = 0
    while first < columns:
        line = first + tl.arange(0, _LINES)
        tl.store(column_means + line, _mean_over_strips(sizes, line, rows, columns, strips), line < columns)
        first += _LINES
    tl.debug_barrier()
    while strip < strips:
        i, totals = strip * HEIGHT + tl.arange(0, HEIGHT), tl.zeros((HEIGHT, WIDTH), tl.float32)
        starts = _row_starts(tile, rows, stride, i, DTYPE)
        left = 0
        while left < columns:
            j = left + tl.arange(0, WIDTH)
            by_column = inverse(tl.load(column_means + j[None, :], j[None, :] < columns, other=1))
            values = _window(starts, columns, j, DTYPE) * tl.where(j[None, :] < columns, _times(gain, by_column), 0)
            totals += values * values
            left += WIDTH
        means = tl.minimum(tl.load(row_sums + i, i < rows, other=0), _LARGEST_FLOAT) * gain / columns.to(tl.float32)
        weights = inverse(means)
        mean_squares = _spread(scratch + i, tl.sum(totals, 1), i < rows) * weights * weights / columns.to(tl.float32)
        row_codes = scale_codes(means, mean_squares)
        weights = _spread(row_sums + i, _times(gain, weights * tl.sqrt(inverse(mean_squares))), i < rows)
        tl.store(codes + i, row_codes.to(tl.uint8), i < rows)
        tl.store(scratch + i, inverse(scales_of(row_codes)), i < rows)
        _sum_columns(starts, columns, weights[:, None], squares + strip * columns, True, DTYPE)
        strip += tl.num_programs(1)


@triton.jit
def finish(
    rows: tl.tensor, columns: tl.tensor, strips: tl.tensor, scratch: tl.tensor, codes: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """
    The third stage: the columns' `codes` and gains. `scratch` then starts with the rows' gains and the columns'.
    Returns the bits of the unit, which are NaN's if a value is not finite, its reciprocal, and the mantissas' sum.
    """
    _, column_means, _, squares, by_strip = _sections(scratch, rows, columns, strips)
    first = 0
    while first < columns:
        j = first + tl.arange(0, _LINES)
        means = tl.load(column_means + j, j < columns, other=0)
        mean_squares = _mean_over_strips(squares, j, rows, columns, strips) * inverse(means) * inverse(means)
        column_codes = scale_codes(means, mean_squares)
        tl.store(codes + rows + j, column_codes.to(tl.uint8), j < columns)
        tl.store(scratch + rows + j, inverse(scales_of(column_codes)), j < columns)
        first += _LINES
    tl.debug_barrier()
    peak, mantissas = _peak_and_mantissas(by_strip, strips)
    unit, gain = _gain_of(peak)
    return tl.where(peak < 0xFF << 23, unit, 0x7FC00000), gain, mantissas
