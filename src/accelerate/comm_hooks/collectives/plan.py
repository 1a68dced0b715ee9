"""Decides which rank owns each tile of a flat tensor, and which tiles travel together."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

import torch

from ..codecs.base import Codec
from ..codecs.cast import EXACT
from ..codecs.tiles import Tile, split_evenly, split_into_tiles
from .message import Shard
from .segment import Segment


# A tensor is not cut finer than this, since each tile needs scales of its own.
FEWEST_VALUES = 1024
_Item = TypeVar("_Item")
# Odd, so that distinct keys give distinct 32-bit salts.
_KEY_MULTIPLIER = 0xC2B2AE35


class Region(NamedTuple):
    """
    The values `start:stop` of a segment, before a codec has cut them into tiles.

    Args:
        owner: The rank that must own them, if that is not left to `partition`.
        rows: If above 1, the region is a rectangle: `start:stop` is its first row, and rows are `stride` apart.
    """

    segment: Segment
    start: int
    stop: int
    owner: int | None = None
    rows: int = 1
    stride: int = 0

    @property
    def size(self) -> int:
        return (self.stop - self.start) * self.rows


def regions_by_bounds(segments: Iterable[Segment]) -> list[Region]:
    """One region for each shard of each segment, as `bounds` prescribe."""
    return [
        Region(segment.around(rank), start, stop, rank)
        for segment in segments
        for rank, (start, stop) in enumerate(pairwise(segment.bounds))
    ]


def _matrix(segment: Segment, codec: Codec) -> tuple[Codec, Tile]:
    """The codec that `segment` travels in, and the segment as that codec folds it."""
    codec = EXACT if segment.exact or segment.size < codec.smallest_tensor else codec
    rows, columns = codec.fold(segment.shape)
    return codec, Tile(segment.offset, rows, columns, columns, segment.key * _KEY_MULTIPLIER % 2**32)


def _tiles(codec: Codec, large: Tile, dtype: torch.dtype) -> Shard:
    return [(codec if large.rows > 1 else codec.for_vectors(dtype), tile) for tile in split_into_tiles(large)]


def _rectangles(matrix: Tile, region: Region) -> list[Tile]:
    """Covers a region with rectangles of `matrix`. A range takes the end of a row, whole rows, and a row's start."""
    (top, left), (bottom, right) = divmod(region.start, matrix.columns), divmod(region.stop, matrix.columns)
    if region.rows > 1:
        width = region.stop - region.start
        if matrix.rows > 1:
            return [matrix.crop(top, top + region.rows, left, left + width)]
        starts = range(left, left + region.rows * region.stride, region.stride)
        return [matrix.crop(0, 1, start, start + width) for start in starts]
    if top == bottom:
        return [matrix.crop(top, top + 1, left, right)]
    return [
        matrix.crop(top, top + (left > 0), left, matrix.columns),
        matrix.crop(top + (left > 0), bottom, 0, matrix.columns),
        matrix.crop(bottom, bottom + 1, 0, right),
    ]


def partition(regions: Iterable[Region], codec: Codec, dtype: torch.dtype, ranks: int) -> list[Shard]:
    """
    Cuts `regions` into tiles, and returns each rank's. Regions without an owner are spread so that the shards have
    about equal bytes. Where a region is cut depends on that region alone.
    """
    shards: list[Shard] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for region in (region for region in regions if region.size):
        its_codec, matrix = _matrix(region.segment, codec)
        for rectangle in (each for each in _rectangles(matrix, region) if each.size):
            if region.owner is not None:
                shards[region.owner] += _tiles(its_codec, rectangle, dtype)
                continue
            count = min(ranks, max(rectangle.size // FEWEST_VALUES, 1))
            for rank, large in zip(sorted(range(ranks), key=loads.__getitem__), split_evenly(rectangle, count)):
                tiles = _tiles(its_codec, large, dtype)
                shards[rank] += tiles
                loads[rank] += sum(codec.encoded_bytes(tile) for codec, tile in tiles)
    return shards


def for_averages(shards: Iterable[Shard], codec: Codec) -> list[Shard]:
    """The same tiles, with `codec.for_averages()` in place of `codec`."""
    back = codec.for_averages()
    return [[(back if its_codec is codec else its_codec, tile) for its_codec, tile in shard] for shard in shards]


def in_batches(
    by_rank: Sequence[Sequence[_Item]], most_values: int, size: Callable[[_Item], int]
) -> Iterator[list[list[_Item]]]:
    """Splits the ranks' lists into batches of about `most_values` values, each with some of every rank's items."""
    totals = [sum(map(size, items)) for items in by_rank]
    count = math.ceil(sum(totals) / most_values)
    batches: list[list[list[_Item]]] = [[[] for _ in by_rank] for _ in range(count)]
    for rank, items in enumerate(by_rank):
        placed = 0
        for item in items:
            batches[placed * count // totals[rank]][rank].append(item)
            placed += size(item)
    return (batch for batch in batches if any(batch))
