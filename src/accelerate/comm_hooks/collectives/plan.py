"""Decides which rank owns each tile of a flat tensor, and which tiles travel together."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import torch

from ..codecs.base import Codec
from ..codecs.cast import EXACT
from ..codecs.tiles import Tile, split_evenly, split_into_tiles
from ..codecs.wire_format import MIX_SECOND
from .message import Shard
from .segment import Segment


# A tensor is not cut into smaller parts, since each part needs scales of its own.
_SMALLEST_PART = 1024


def _matrix(segment: Segment, codec: Codec) -> tuple[Codec, Tile]:
    """The codec that `segment` travels in, and the segment as that codec folds it."""
    codec = EXACT if segment.exact or segment.size < codec.smallest_tensor else codec
    rows, columns = codec.fold(segment.shape)
    return codec, Tile(segment.offset, rows, columns, columns, segment.key * MIX_SECOND % 2**32)


def _tiles(codec: Codec, parts: Iterable[Tile], dtype: torch.dtype) -> Shard:
    return [
        (codec if part.rows > 1 else codec.for_vectors(dtype), tile)
        for part in parts
        if part.size
        for tile in split_into_tiles(part)
    ]


def deal_evenly(segments: Sequence[Segment], codec: Codec, dtype: torch.dtype, ranks: int) -> list[Shard]:
    """A shard for each rank, of about equal bytes. Where a segment is cut depends on that segment alone."""
    shards: list[Shard] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for segment in segments:
        its_codec, matrix = _matrix(segment, codec)
        parts = split_evenly(matrix, min(ranks, max(matrix.size // _SMALLEST_PART, 1)))
        for rank, part in zip(sorted(range(ranks), key=loads.__getitem__), parts):
            tiles = _tiles(its_codec, [part], dtype)
            shards[rank] += tiles
            loads[rank] += sum(codec.encoded_bytes(tile) for codec, tile in tiles)
    return shards


def _rectangles(matrix: Tile, start: int, stop: int) -> list[Tile]:
    """Covers the values `start:stop` with the end of a row, whole rows, and the start of a row."""
    (top, left), (bottom, right) = divmod(start, matrix.columns), divmod(stop, matrix.columns)
    if top == bottom:
        return [matrix.part(top, top + 1, left, right)]
    return [
        matrix.part(top, top + (left > 0), left, matrix.columns),
        matrix.part(top + (left > 0), bottom, 0, matrix.columns),
        matrix.part(bottom, bottom + 1, 0, right),
    ]


def deal_by_bounds(segments: Sequence[Segment], codec: Codec, dtype: torch.dtype, ranks: int) -> list[Shard]:
    """The shards that the segments' `bounds` prescribe."""
    shards: list[Shard] = [[] for _ in range(ranks)]
    for segment in segments:
        its_codec, matrix = _matrix(segment, codec)
        for shard, (start, stop) in zip(shards, pairwise(segment.bounds), strict=True):
            shard += _tiles(its_codec, _rectangles(matrix, start, stop), dtype)
    return shards


def in_batches(shards: Sequence[Shard], most_values: int) -> Iterator[list[Shard]]:
    """Splits the shards alike, into batches of about `most_values` values in all."""
    sizes = [sum(tile.size for _, tile in shard) for shard in shards]
    count = math.ceil(sum(sizes) / most_values)
    batches: list[list[Shard]] = [[[] for _ in shards] for _ in range(count)]
    for rank, shard in enumerate(shards):
        dealt = 0
        for codec, tile in shard:
            batches[dealt * count // sizes[rank]][rank].append((codec, tile))
            dealt += tile.size
    return (batch for batch in batches if any(batch))
