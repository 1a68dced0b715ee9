"""The wire format in torch operations: the reference, and what runs where there are no fused kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ....codecs.tiles import Tile, TileTable
from ....codecs.transfer import to_device
from .. import wire_format as wire


# The values that are worked on at once. A CPU should keep them in its cache, and a GPU wants few launches.
_CPU_BATCH, _DEVICE_BATCH = 2**18, 2**24
_WORD = 2**32 - 1


def _batches(table: TileTable, most_values: int) -> Iterator[list[tuple[Tile, int]]]:
    """Tiles of one shape, each with the start of its bytes."""
    by_shape: dict[tuple[int, int], list[tuple[Tile, int]]] = {}
    for tile, start in table:
        by_shape.setdefault((tile.rows, tile.columns), []).append((tile, start))
    for (rows, columns), alike in by_shape.items():
        count = max(most_values // (rows * columns), 1)
        yield from (alike[first : first + count] for first in range(0, len(alike), count))


def _mix(words: Tensor) -> Tensor:
    """Hashes the low 32 bits of int64 values."""
    words = words & _WORD
    words = (words ^ words >> 16) * wire.MIX_FIRST & _WORD
    words = (words ^ words >> 13) * wire.MIX_SECOND & _WORD
    return words ^ words >> 16


def _draws(seeds: Tensor, count: int) -> Tensor:
    """`[tiles, count]` random 32-bit words."""
    return _mix(seeds[:, None] + torch.arange(0, count * wire.GOLDEN, wire.GOLDEN, device=seeds.device))


def _signs(draws: Tensor) -> list[Tensor]:
    """The signs of the rotation's two rounds."""
    return [(1 - 2 * (draws >> bit & 1)).to(torch.int16) for bit in (0, 1)]


def _hadamard(blocks: Tensor) -> Tensor:
    """Transforms the middle dimension, and overwrites `blocks`. Unlike a matrix product, this is exact everywhere."""
    tiles, length, _ = blocks.shape
    spare = torch.empty_like(blocks)
    for stage in range(length.bit_length() - 1):
        source, target = (tensor.view(tiles << stage, 2, -1).unbind(1) for tensor in (blocks, spare))
        torch.add(*source, out=target[0])
        torch.sub(*source, out=target[1])
        blocks, spare = spare, blocks
    return blocks


def _scale_codes(scales: Tensor, nonzero: Tensor) -> Tensor:
    nearest = (scales.view(torch.int32) + (1 << wire.SCALE_SHIFT - 1) >> wire.SCALE_SHIFT) - wire.SCALE_BIAS
    return nearest.clamp_(1, 255).mul_(nonzero).to(torch.uint8)


def _scales(codes: Tensor) -> Tensor:
    return (codes.int() + wire.SCALE_BIAS << wire.SCALE_SHIFT).mul_(codes != 0).view(torch.float32)


def _inverse(scales: Tensor) -> Tensor:
    return scales.clamp(min=wire.TINY).reciprocal_()


def balance(tiles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """
    Divides `tiles`, `[tiles, rows, columns]`, in place by their scales. Returns each tile's unit, which is NaN if it
    is not finite, and the codes of its rows' and columns' scales.
    """
    _, rows, columns = tiles.shape
    sizes = tiles.abs()
    # Without their sign, floats order as their bits do, NaN last.
    exponents = sizes.view(torch.int32).amax((1, 2), keepdim=True).bitwise_and_(0xFF << 23)
    units = exponents.clamp(1 << 23, 253 << 23).view(torch.float32)
    tiles.div_(units)
    # Means of magnitudes come first, since they cannot underflow. Root mean squares then refine them.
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
    half = 1 << format.bits - 1
    peaks = blocks.abs().amax(1, keepdim=True).clamp_(min=wire.TINY)
    # Upwards, so that no value passes the last level.
    steps = (peaks.div_(half - 1).view(torch.int32) + 0x100FF & -0x10000).view(torch.float32)
    draws = (_draws(seeds, format.block + blocks.shape[2]) >> 32 - wire.FRACTION_BITS).int()
    dither = (draws[:, : format.block, None] + draws[:, None, format.block :]).bitwise_and_(2**wire.FRACTION_BITS - 1)
    fixed = dither.add_(blocks.mul_(2**wire.FRACTION_BITS / steps).int())
    return steps, fixed.bitwise_right_shift_(wire.FRACTION_BITS).add_(half)


def _rotate_and_round(format: wire.Format, blocks: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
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
    overlaps = (2 * codes).sub_(2 * half - 1).int().mul_(rotated).sum(1, keepdim=True, dtype=torch.int32)
    steps = (squares * gains / (16 * overlaps.clamp_(min=1))).view(torch.int32)
    return (steps + (seeds & 0xFFFF).int()[:, None, None] & -0x10000).view(torch.float32), codes


def _pack(codes: Tensor, bits: int) -> Tensor:
    packed, *others = codes.to(torch.uint8).chunk(8 // bits, 1)
    for index, other in enumerate(others, start=1):
        packed.add_(other, alpha=1 << bits * index)
    return packed


def _unpack(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return (packed[:, None] >> shifts[:, None]).bitwise_and_(2**bits - 1)


def encode(format: wire.Format, values: Tensor, table: TileTable, payload: Tensor, salt: int) -> None:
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
    # A CPU takes one sender at a time.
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
