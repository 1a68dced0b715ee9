"""
Holds the Triton code that finds a tile's unit and its row and column scales: steps 2 and 3 of `torch_ops.py`.

A *tile* is a piece of a gradient matrix. Its *unit* is the power of two at or below its largest magnitude. The work
has three stages: `sum_sizes`, `sum_squares` and `finish`. Each stage needs the complete result of the stage before it.
A *gain* is the reciprocal of a unit or a scale.

Several Triton programs can share a tile. The tile is then divided into *strips* of consecutive rows. Each strip's sums
go to scratch memory and are added up in a fixed order, so the result does not depend on the number of programs.
"""

import triton
import triton.language as tl

from .triton_values import WINDOW, as_float, inverse, scale_codes, scales_of, typed


_LARGEST_FLOAT = tl.constexpr(3.4e38)
# The number of strips or columns that a program handles at once: one for each thread.
_LINES = tl.constexpr(256)


def scratch_floats(rows, columns, strips):  # type: ignore[no-untyped-def]  # Numbers, or arrays of them.
    """
    Returns the number of float32 values of scratch memory needed to find a matrix's row and column scale factors.

    The matrix has `rows` by `columns` values, and its rows are processed in `strips` groups. The arguments may be
    numbers, or NumPy arrays with an entry for each matrix.
    """
    return 2 * (rows + columns + strips + strips * columns)


@triton.jit
def _sections(scratch: tl.tensor, rows: tl.tensor, columns: tl.tensor, strips: tl.tensor) -> tuple[tl.tensor, ...]:
    """
    Returns five pointers into `scratch`, the working memory for finding a matrix's row and column scale factors.

    The matrix has `rows` by `columns` values, and is processed in `strips` groups of consecutive rows. The memory
    starts with a multiplier for each row and each column. The pointers are to the parts after those, in this order:

    - each row's sum of magnitudes, which a later stage overwrites with the row's weight
    - the mean magnitude of each column
    - each strip's sums of magnitudes, by column
    - each strip's sums of squares, by column
    - two int32 arrays behind one pointer: the bits of each strip's largest magnitude, and then each strip's sum of
      its values' mantissas, which goes into the seed of the random rounding
    """
    row_sums = scratch + rows + columns
    column_means = row_sums + rows
    sizes = column_means + columns
    squares = sizes + strips * columns
    return row_sums, column_means, sizes, squares, (squares + strips * columns).to(tl.pointer_type(tl.int32))


@triton.jit
def _gain_of(peak: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """
    Returns the bits of the power of two at or below the float whose bits are `peak`, and that power's reciprocal.

    The power is limited to the range in which both it and its reciprocal are normal float32 numbers.
    """
    unit = tl.minimum(tl.maximum(peak & 0xFF << 23, 1 << 23), 253 << 23)
    return unit, ((254 << 23) - unit).to(tl.float32, bitcast=True)


@triton.jit
def _times(gain: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """
    Returns `gain * weights`, capped so that the product stays finite.

    Combining the two factors beforehand saves a multiplication for each value of the gradient matrix that they scale.
    Only a row or column of zeros or of denormal values reaches the cap.
    """
    return tl.minimum(gain * weights, _LARGEST_FLOAT)


@triton.jit
def _row_starts(tile: tl.tensor, rows: tl.tensor, stride: tl.tensor, i: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """
    Returns a column of pointers to the first value in each of the rows `i` of `tile`.

    `tile` points to a piece of a gradient matrix, with `rows` rows of values of the type `DTYPE`, whose rows lie
    `stride` values apart. An index past the end points to the last row again, which is cheaper than masking the loads.
    """
    return (typed(tile, DTYPE) + tl.minimum(i, rows - 1) * stride)[:, None]


@triton.jit
def _window(starts: tl.tensor, columns: tl.tensor, j: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """
    Loads the columns `j` of some rows of a matrix of the type `DTYPE`, and returns them as float32.

    `starts` holds a pointer to each row's first value. An index of `columns` or more repeats the last column.
    """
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
    """
    Multiplies each of the rows at `starts` by its weight, and writes a sum for each column to `sums`.

    `starts` holds a pointer to each row, which has `columns` values of the type `DTYPE`. The rows are not changed. The
    sums are of the squares if `SQUARES` is true, and otherwise of the magnitudes.
    """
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
    Returns `values`, which has an entry for each row, after storing it at `places` and loading it again.

    Entries for which `inside` is false become 0. Without this trip through memory, the compiler would repeat the
    computation before or after it in every thread that holds a part of the row.
    """
    tl.debug_barrier()
    tl.store(places, values, inside)
    tl.debug_barrier()
    return tl.load(places, inside, other=0)


@triton.jit
def _mean_over_strips(
    sums: tl.tensor, j: tl.tensor, rows: tl.tensor, columns: tl.tensor, strips: tl.tensor
) -> tl.tensor:
    """
    Returns the means of the columns `j` over all `rows` rows of a matrix, from partial sums.

    The rows are divided into `strips` groups. `sums` points to an array `[strips, columns]` of each group's column
    sums, which are added up in order.
    """
    total = tl.zeros(j.shape, tl.float32)
    strip = 0
    while strip < strips:
        total += tl.load(sums + strip * columns + j, j < columns, other=0)
        strip += 1
    return total / rows.to(tl.float32)


@triton.jit
def _wrapping_sum(words: tl.tensor) -> tl.tensor:
    """Returns the sum of the int32 `words`, modulo `2**32`."""
    # The sum is taken in int64, because Triton's interpreter raises an error if a scalar overflows.
    return tl.sum(words.to(tl.int64)).to(tl.int32)


@triton.jit
def _peak_and_mantissas(by_strip: tl.tensor, strips: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """
    Returns the bits of a matrix's largest magnitude, and the sum of all its values' mantissas modulo `2**32`.

    The matrix's rows are divided into `strips` groups. `by_strip` points to the bits of each group's largest
    magnitude, which are followed by each group's sum of mantissas.
    """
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
    """
    Runs the first stage of finding a scale factor for each row and each column of `tile`, before quantizing.

    `tile` points to a piece of a gradient matrix, with `rows` by `columns` values of the type `DTYPE`, whose rows lie
    `stride` values apart. A *strip* is `HEIGHT` consecutive rows, and the Triton programs along the grid's second axis
    share the strips.

    For each strip, writes to `scratch` the largest magnitude, the sum of the mantissas and each row's sum of
    magnitudes. Then divides each row by its mean magnitude, and writes each column's sum of magnitudes. The tile
    itself is not changed. The whole tile's largest magnitude is not known yet, so each strip is scaled by its own.
    """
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
            # Takes the maximum over the rows that one thread holds, so that the thread needs one register for it.
            peaks = tl.maximum(peaks, tl.max(tl.reshape(bits, (16, HEIGHT // 16, WIDTH)), 0))
            mantissas += bits & 0x7FFFFF
            left += WIDTH
        peak = tl.max(peaks)
        tl.store(by_strip + strip, peak)
        tl.store(by_strip + strips + strip, _wrapping_sum(tl.sum(tl.where(i[:, None] < rows, mantissas, 0), 0)))
        # A sum that overflows only gives a poorer first estimate of the scale, which the second stage corrects.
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
    """
    Runs the second stage of finding a scale factor for each row and each column of `tile`, before quantizing.

    `tile` points to a piece of a gradient matrix, with `rows` by `columns` values of the type `DTYPE`, whose rows lie
    `stride` values apart. A *strip* is `HEIGHT` consecutive rows, and the Triton programs along the grid's second axis
    share the strips.

    Divides the values by the mean magnitudes from `sum_sizes`, and sums their squares by row. That gives each row's
    scale, whose one-byte encoding is written to `codes` and whose reciprocal is written to `scratch`. Then writes each
    strip's sums of squares by column to `scratch`, for `finish`. The tile itself is not changed.
    """
    WIDTH: tl.constexpr = WINDOW // HEIGHT
    strip, strips = tl.program_id(1), tl.cdiv(rows, HEIGHT)
    row_sums, column_means, sizes, squares, by_strip = _sections(scratch, rows, columns, strips)
    peak = _peak_and_mantissas(by_strip, strips)[0]
    gain = _gain_of(peak)[1]
    # Every program of the tile writes the same means, so no program has to wait for another.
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
    Runs the last stage of finding a scale factor for each row and column of a tile (a piece of a gradient matrix).

    The earlier stages have left in `scratch` the column sums of `strips` groups of rows. This stage computes the
    column scales from those sums. Each is encoded as a byte and written to `codes`, after those of the rows.
    Afterwards `scratch` starts with the reciprocals of the row scales and then of the column scales.

    Returns the bits of the tile's unit (the power of two at or below its largest magnitude), the unit's reciprocal,
    and the sum of the tile's mantissas. The bits are those of NaN if the tile holds a value that is not finite.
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
