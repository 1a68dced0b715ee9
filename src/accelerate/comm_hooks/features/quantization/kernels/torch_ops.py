"""
Implements the quantizer in torch operations. This is the reference, and it runs wherever no faster kernel does.

A *tile* is a piece of a gradient matrix, of about 256 by 256 values. Each tile is encoded by itself:

1. Compute a seed by hashing the tile's key, the sender, `random_seed` and the sum of the values' mantissas.
2. Divide the tile by its *unit*, the power of two at or below its largest magnitude. If a value is not finite, the
   unit is NaN, and the whole tile decodes to NaN.
3. *Balance* the tile: find a scale for each row and each column, round each scale to a byte, and divide each value by
   `min(row scale * column scale, 1)`. A row or column of zeros gets the scale 0. Rows and columns may differ in size
   by a factor of `2**48` before the smaller ones lose precision.
4. Deal the values into *blocks* of `Format.block` values. Each block will have its own *step size*.
5. For 8 and 4 bits, follow QSGD (Alistarh et al., 2017, https://arxiv.org/abs/1610.02132). The step size is the
   block's largest magnitude divided by the largest level. Each value becomes `floor(value / step size + u)`, where `u`
   is uniform in [0, 1). This is unbiased, and a zero stays zero.
6. For 2 bits and 1 bit, follow EDEN (Vargaftik et al., 2022, https://arxiv.org/abs/2108.08842) and DRIVE (Vargaftik et
   al., 2021, https://arxiv.org/abs/2105.08339) instead. Scale the block to a fixed norm and round it to int16. Rotate
   it by two rounds of random sign flips and a Hadamard transform, which makes its values nearly Gaussian. Keep which
   of four ranges each value lies in, or only its sign. Choose the step size that makes the error orthogonal to the
   block, so that the error averages to zero over rotations. Two rounds only approach a uniform rotation, so a block
   with two or three nonzero values keeps a bias of up to about 1% of its norm.
7. Pack the resulting integer *codes*, with the unit, the seed, the step sizes and the scales, into the *record* that
   `wire_format.py` describes.

A tile is decoded from the records of all senders:

8. Turn each code into a signed integer *level*. After step 6, undo the rotation, in integers.
9. Compute each value as `level * (step size * (unit * factor)) * min(row scale * column scale, 1)`. For an average,
   `factor` is one over the number of senders.
10. Add up the senders' values in rank order. Clamp a float16 result to its finite range.

Encoders may differ in the last bit of a sum. Every decoder must give exactly the same bits, or ranks with different
kernels would drift apart. Decoders therefore use only integers and single float32 operations in this order, with no
fused multiply-add.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ....codecs.tiles import Tile, TileTable
from ....codecs.transfer import to_device
from .. import wire_format as wire


# The number of values that are processed at once. On a CPU they should fit the cache. A GPU needs few launches.
_CPU_BATCH, _DEVICE_BATCH = 2**18, 2**24
_WORD = 2**32 - 1


def _batches(table: TileTable, most_values: int) -> Iterator[list[tuple[Tile, int]]]:
    """
    Groups the tiles (pieces of gradient matrices) in `table` by shape, and yields lists that can be stacked and
    processed together.

    A list has at most `most_values` values, unless a single tile is larger. Each entry is a pair of a tile and the
    offset of its first byte in the encoded message.
    """
    by_shape: dict[tuple[int, int], list[tuple[Tile, int]]] = {}
    for tile, start in table:
        by_shape.setdefault((tile.rows, tile.columns), []).append((tile, start))
    for (rows, columns), alike in by_shape.items():
        count = max(most_values // (rows * columns), 1)
        yield from (alike[first : first + count] for first in range(0, len(alike), count))


def _mix(words: Tensor) -> Tensor:
    """Hashes the low 32 bits of each int64 value with MurmurHash3's finalizer."""
    words = words & _WORD
    words = (words ^ words >> 16) * wire.MIX_FIRST & _WORD
    words = (words ^ words >> 13) * wire.MIX_SECOND & _WORD
    return words ^ words >> 16


def _draws(seeds: Tensor, count: int) -> Tensor:
    """Returns `count` random 32-bit words for each seed, as an int64 tensor of shape `[len(seeds), count]`."""
    return _mix(seeds[:, None] + torch.arange(0, count * wire.GOLDEN, wire.GOLDEN, device=seeds.device))


def _signs(draws: Tensor) -> list[Tensor]:
    """
    Returns two int16 tensors of random signs, 1 or -1, from bits 0 and 1 of the random words `draws`.

    The 1-bit and 2-bit quantizers multiply values by these signs before each of their two Hadamard transforms.
    """
    return [(1 - 2 * (draws >> bit & 1)).to(torch.int16) for bit in (0, 1)]


def _hadamard(blocks: Tensor) -> Tensor:
    """
    Returns the unnormalized Hadamard transform of `blocks` along dimension 1. `blocks` is overwritten.

    The transform uses only integer sums and differences. Unlike a matrix product, these are exact on every device.
    """
    tiles, length, _ = blocks.shape
    spare = torch.empty_like(blocks)
    for stage in range(length.bit_length() - 1):
        source, target = (tensor.view(tiles << stage, 2, -1).unbind(1) for tensor in (blocks, spare))
        torch.add(*source, out=target[0])
        torch.sub(*source, out=target[1])
        blocks, spare = spare, blocks
    return blocks


def _scale_codes(scales: Tensor, nonzero: Tensor) -> Tensor:
    """
    Encodes each float32 in `scales` as the byte, from 1 to 255, that stands for the nearest value.

    The byte `k` stands for `(1 + (k % 4) / 4) * 2 ** (k // 4 - 48)`. The result is 0 where `nonzero` is false.
    """
    nearest = (scales.view(torch.int32) + (1 << wire.SCALE_SHIFT - 1) >> wire.SCALE_SHIFT) - wire.SCALE_BIAS
    return nearest.clamp_(1, 255).mul_(nonzero).to(torch.uint8)


def _scales(codes: Tensor) -> Tensor:
    """
    Returns the float32 scale factors of rows or columns that the bytes `codes` stand for.

    The byte `k` stands for `(1 + (k % 4) / 4) * 2 ** (k // 4 - 48)`, except that 0 stands for zero.
    """
    return (codes.int() + wire.SCALE_BIAS << wire.SCALE_SHIFT).mul_(codes != 0).view(torch.float32)


def _inverse(scales: Tensor) -> Tensor:
    """Returns `1 / scales`. A scale below `TINY` counts as `TINY`, so that the result is finite."""
    return scales.clamp(min=wire.TINY).reciprocal_()


def balance(tiles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """
    Rescales each matrix in `tiles` in place, so that all its rows and columns have a similar size. These are steps 2
    and 3 of the algorithm in this module's docstring.

    `tiles` is float32 and has the shape `[tiles, rows, columns]`. Returns three tensors, with which a decoder undoes
    the scaling: a power of two for each tile (its unit), a byte for each row's scale, and a byte for each column's
    scale. The unit is NaN if the tile holds a value that is not finite.
    """
    _, rows, columns = tiles.shape
    sizes = tiles.abs()
    # Floats that are not negative sort as their bits do, with inf and NaN last.
    exponents = sizes.view(torch.int32).amax((1, 2), keepdim=True).bitwise_and_(0xFF << 23)
    units = exponents.clamp(1 << 23, 253 << 23).view(torch.float32)
    tiles.div_(units)
    # The first estimate of a scale is a mean magnitude, since squares could underflow. A root mean square refines it.
    row_means = sizes.div_(units).mean(2, keepdim=True)
    column_means = sizes.mul_(_inverse(row_means)).mean(1, keepdim=True)
    squares = sizes.mul_(_inverse(column_means)).square_()
    row_squares = squares.mean(2, keepdim=True)
    column_squares = squares.mul_(_inverse(row_squares)).mean(1, keepdim=True)
    row_codes = _scale_codes(row_means.clamp(min=wire.TINY) * row_squares.sqrt(), row_means > 0)
    column_codes = _scale_codes(column_means.clamp(min=wire.TINY) * column_squares.sqrt(), column_means > 0)
    tiles.mul_(torch.mul(_inverse(_scales(row_codes)), _inverse(_scales(column_codes)), out=sizes).clamp_(min=1))
    return units.masked_fill(exponents == 0xFF << 23, torch.nan), row_codes, column_codes


def _round_stochastically(format: wire.Format, blocks: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
    """
    Rounds each value up or down at random, to a multiple of its block's step size. This is step 5 of the algorithm in
    this module's docstring.

    A *block* is a group of values that share a *step size*, the spacing of the levels to which they are rounded.
    `blocks` has the shape `[matrices, block length, blocks]` and is overwritten. `seeds` has a random seed for each
    matrix. Returns the blocks' step sizes and the values' codes. A code is the multiple plus `2 ** (bits - 1)`, so
    that no code is negative.
    """
    half = 1 << format.bits - 1
    peaks = blocks.abs().amax(1, keepdim=True).clamp_(min=wire.TINY)
    # The step size is rounded up to a bfloat16, so that no value lies beyond the last level.
    steps = (peaks.div_(half - 1).view(torch.int32) + 0x100FF & -0x10000).view(torch.float32)
    draws = (_draws(seeds, format.block + blocks.shape[2]) >> 32 - wire.FRACTION_BITS).int()
    # A value's random fraction is the sum, modulo 1, of a draw for its place in the block and a draw for the block.
    dither = (draws[:, : format.block, None] + draws[:, None, format.block :]).bitwise_and_(2**wire.FRACTION_BITS - 1)
    fixed = dither.add_(blocks.mul_(2**wire.FRACTION_BITS / steps).int())
    return steps, fixed.bitwise_right_shift_(wire.FRACTION_BITS).add_(half)


def _rotate_and_round(format: wire.Format, blocks: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
    """
    Rotates each block at random, and rounds each rotated value to one of `2**bits` levels. This is step 6 of the
    algorithm in this module's docstring.

    A *block* is a group of values that share a *step size*, the spacing of the levels to which they are rounded. The
    rotation is two rounds of random sign flips and a Hadamard transform. `blocks` has the shape `[matrices, block
    length, blocks]` and is overwritten. `seeds` has a random seed for each matrix. Returns the blocks' step sizes and
    the values' codes, which number the levels from 0 to `2**bits - 1`.
    """
    half = 1 << format.bits - 1
    draws = _draws(seeds, format.block)[:, :, None]
    first, second = _signs(draws)
    squares = blocks.square().sum(1, keepdim=True)
    gains = _inverse(squares.sqrt()).mul_(wire.ROTATED_NORM)
    whole = blocks.mul_(gains * 0x10000).int().add_((draws >> 2 & 0xFFFF).int()).bitwise_right_shift_(16)
    rotated = _hadamard(whole.to(torch.int16).mul_(first))
    rotated = _hadamard(rotated.add_(8).bitwise_right_shift_(4).mul_(second))
    dither = ((draws >> 32 - wire.DITHER_BITS) - (1 << wire.DITHER_BITS - 1)).to(torch.int16)
    codes = (rotated + dither).bitwise_right_shift_(wire.DEVIATION_BITS).add_(half).clamp_(0, 2 * half - 1)
    # The error is orthogonal to the block if the step size is proportional to `norm**2 / dot(levels, rotated)`.
    overlaps = (2 * codes).sub_(2 * half - 1).int().mul_(rotated).sum(1, keepdim=True, dtype=torch.int32)
    steps = (squares * gains / (16 * overlaps.clamp_(min=1))).view(torch.int32)
    # The seed's low bits round the step size to a bfloat16 at random, which adds no bias.
    return (steps + (seeds & 0xFFFF).int()[:, None, None] & -0x10000).view(torch.float32), codes


def _pack(codes: Tensor, bits: int) -> Tensor:
    """
    Returns the integers `codes`, which have `bits` bits each, packed `8 // bits` to a byte.

    Dimension 1 is cut into `8 // bits` equal parts. Each byte holds one integer of each part, with the first part in
    the lowest bits.
    """
    packed, *others = codes.to(torch.uint8).chunk(8 // bits, 1)
    for index, other in enumerate(others, start=1):
        packed.add_(other, alpha=1 << bits * index)
    return packed


def _unpack(packed: Tensor, bits: int) -> Tensor:
    """
    Splits each byte of the matrix `packed` into `8 // bits` integers of `bits` bits each, lowest bits first.

    The result has the shape `[rows, 8 // bits, bytes]`, so that flattening a row gives the order from before `_pack`.
    For 8 bits, `packed` is returned as it is.
    """
    if bits == 8:
        return packed
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return (packed[:, None] >> shifts[:, None]).bitwise_and_(2**bits - 1)


def encode(format: wire.Format, values: Tensor, table: TileTable, payload: Tensor, salt: int) -> None:
    """
    Quantizes the tiles of the flat tensor `values`, and writes the result into the bytes `payload`. These are steps 1
    to 7 of the algorithm in this module's docstring.

    A tile is a piece of a gradient matrix that is encoded by itself. `table` lists each tile's place in `values` and
    in `payload`. `salt` goes into the random seeds, and differs between senders. `values` is not changed.
    """
    for batch in _batches(table, _CPU_BATCH if values.is_cpu else _DEVICE_BATCH):
        tile, count = batch[0][0], len(batch)
        sections = format.sections(tile.rows, tile.columns)
        tiles = torch.stack([tile.of(values) for tile, _ in batch]).float()
        mantissas = (tiles.view(torch.int32) & 2**23 - 1).sum((1, 2), dtype=torch.int32)
        keys = to_device(torch.tensor([tile.key + salt for tile, _ in batch], device="cpu"), values.device)
        seeds = _mix(_mix(keys) + mantissas)
        units, row_codes, column_codes = balance(tiles)
        flat, padding = tiles.view(count, -1), -tile.size % format.block
        blocks = (torch.nn.functional.pad(flat, (0, padding)) if padding else flat).view(count, format.block, -1)
        steps, codes = (_rotate_and_round if format.rotates else _round_stochastically)(format, blocks, seeds)
        fields = [units, seeds.int(), _pack(codes, format.bits), steps.bfloat16(), row_codes, column_codes]
        as_bytes = [field.reshape(count, -1).view(torch.uint8) for field in fields]
        records = torch.cat([*as_bytes, payload.new_zeros(count, sections[-1])], 1)
        torch.unbind_copy(records, out=[payload[start : start + sum(sections)] for _, start in batch])


def _decode_records(format: wire.Format, records: Tensor, rows: int, columns: int, factor: float) -> Tensor:
    """
    Dequantizes each row of `records`, which holds the encoded bytes of one tile (a piece of a gradient matrix).

    Returns the values times `factor`, as float32 of the shape `[len(records), rows, columns]`. These are steps 8 and 9
    of the algorithm in this module's docstring.
    """
    units, seeds, packed, steps, row_codes, column_codes, _ = records.split(format.sections(rows, columns), 1)
    count, half = len(records), 1 << format.bits - 1
    codes = _unpack(packed, format.bits).reshape(count, format.block, -1)
    if format.rotates:
        first, second = _signs(_draws(seeds.view(torch.int32)[:, 0].long(), format.block)[:, :, None])
        levels = codes.to(torch.int16).mul_(2).sub_(2 * half - 1)
        levels = _hadamard(_hadamard(levels).mul_(second)).mul_(first).float()
    else:
        levels = codes.float().sub_(half)
    levels.mul_((steps.view(torch.bfloat16).float() * (units.view(torch.float32) * factor))[:, None])
    scales = (_scales(row_codes)[:, :, None] * _scales(column_codes)[:, None]).clamp_(max=1)
    return scales.mul_(levels.view(count, -1)[:, : rows * columns].view_as(scales))


def decode(format: wire.Format, payloads: Tensor, table: TileTable, out: Tensor, factor: float) -> None:
    """
    Decodes each sender's row of `payloads`, and writes the sum times `factor` into the flat tensor `out`.

    `payloads` has the shape `[senders, bytes]`. Only the tiles (pieces of gradient matrices) that `table` lists are
    written. A float16 result is clamped to its finite range. These are steps 8 to 10 of the module's list.
    """
    # A CPU decodes one sender at a time, to stay in its cache. A GPU decodes all senders at once, in smaller batches.
    for batch in _batches(table, _CPU_BATCH if out.is_cpu else _DEVICE_BATCH // len(payloads)):
        rows, columns = batch[0][0].rows, batch[0][0].columns
        size = sum(format.sections(rows, columns))
        records = torch.stack([payloads[:, start : start + size] for _, start in batch], 1)
        terms = (
            term
            for senders in records.split(1 if out.is_cpu else len(records))
            for term in _decode_records(format, senders.flatten(0, 1), rows, columns, factor).split(len(batch))
        )
        total = next(terms)
        for term in terms:
            total.add_(term)
        if out.dtype == torch.float16:
            total.clamp_(-wire.FLOAT16_MAX, wire.FLOAT16_MAX)
        torch.unbind_copy(total.to(out.dtype), out=[tile.of(out) for tile, _ in batch])
