"""
Cuts the tensors of a flat tensor into tiles (blocks that are encoded on their own), decides which rank owns each tile,
and groups the tiles into jobs (generators of collectives). A tile's owner is the rank that averages it.

1. Each tensor becomes one `Region`, or one region for each rank if the caller prescribes the owners.
2. `partition` views each tensor as a matrix, covers each region with rectangles, and cuts those into tiles. It returns
   each rank's tiles, which are that rank's shard.
3. `in_batches` splits the shards into batches of limited size. Each batch becomes one job.

All of this depends only on shapes and types, so every rank computes the same plan without communicating.
"""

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


# A tensor is not divided among ranks into parts smaller than this, because each tile must send scales of its own.
FEWEST_VALUES = 1024
_Item = TypeVar("_Item")
# Spreads the segments' keys over 32 bits, to seed their tiles. It is odd, so that distinct keys give distinct seeds.
_KEY_MULTIPLIER = 0xC2B2AE35


class Region(NamedTuple):
    """
    A part of one tensor, before that part has been cut into tiles (blocks that a codec encodes on their own).

    Args:
        segment: Describes the tensor, and where it lies in a flat tensor.
        start, stop: The range of the tensor's values that the region covers, counted in memory order.
        owner: The rank that must average the region, or that sends it in an all-gather. With `None`, `partition`
            chooses the owners.
        rows: If this is above 1, the region is a rectangle of that many rows, and `start:stop` is only its first row.
        stride: For a rectangle, the distance between the starts of two rows.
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
    """
    Splits each of the tensors `segments` into the slices that its `bounds` give to the ranks, and returns all slices
    as one list.

    The `Region` for a tensor and a rank covers the tensor's values `bounds[rank]:bounds[rank + 1]`, and has that rank
    as its `owner`.
    """
    return [
        Region(segment.without_pitch(rank), start, stop, rank)
        for segment in segments
        for rank, (start, stop) in enumerate(pairwise(segment.bounds))
    ]


def _matrix(segment: Segment, codec: Codec) -> tuple[Codec, Tile]:
    """
    Returns the codec in which the tensor `segment` is sent, and one `Tile` (the position and shape of a rectangle of
    values in a flat tensor) that covers the whole tensor as a matrix.

    The codec is `codec`, unless the tensor is marked `exact` or is too small to compress, in which case it is the
    codec that sends values unchanged. The chosen codec decides the matrix's shape.
    """
    codec = EXACT if segment.exact or segment.size < codec.smallest_tensor else codec
    rows, columns = codec.fold(segment.shape)
    return codec, Tile(segment.offset, rows, columns, columns, segment.key * _KEY_MULTIPLIER % 2**32)


def _tiles(codec: Codec, large: Tile, dtype: torch.dtype) -> Shard:
    """
    Cuts `large`, a rectangle of a tensor's values, into tiles (blocks that are encoded on their own), and returns a
    list of pairs `(codec, tile)`.

    The codec is `codec`, or `codec.for_vectors(dtype)` if the rectangle has only one row. The latter is the codec's
    variant for vectors, and `dtype` is the type of the values.
    """
    return [(codec if large.rows > 1 else codec.for_vectors(dtype), tile) for tile in split_into_tiles(large)]


def _rectangles(matrix: Tile, region: Region) -> list[Tile]:
    """
    Returns rectangles that together cover exactly `region`, a part of a tensor's values. `matrix` describes the whole
    tensor as a matrix. Some of the rectangles may be empty.

    A range within one row takes one rectangle. A range that spans several rows takes three rectangles: the end of its
    first row, the whole rows, and the start of its last row. A region that is a rectangle already takes one, or one
    for each of its rows if `matrix` is a single row.
    """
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
    Cuts `regions` (parts of tensors) into tiles (blocks that are encoded on their own), and assigns each tile to the
    process that will average or send it.

    Returns a list of pairs `(codec, tile)` for each process. `ranks` is the number of processes, and `dtype` is the
    type of the values. A tile's codec is `codec`, except in vectors and in tensors that are sent uncompressed.

    A region with an `owner` goes to that rank. Any other region is split among the ranks that have the fewest encoded
    bytes so far, so that all ranks get about equally many.

    The other regions decide only which rank gets a tile, and not where a region is cut. So a gradient's result does
    not depend on which bucket the gradient is in.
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
    """
    Returns a copy of `shards` in which `codec` is replaced by `codec.for_averages()`, the codec in which the finished
    averages are sent in the all-gather that ends an all-reduce.

    A shard lists the tiles (blocks of tensors) that one rank averages, as pairs `(codec, tile)`. Tiles that use
    another codec, such as those sent uncompressed, keep their codec.
    """
    back = codec.for_averages()
    return [[(back if its_codec is codec else its_codec, tile) for its_codec, tile in shard] for shard in shards]


def in_batches(
    by_rank: Sequence[Sequence[_Item]], most_values: int, size: Callable[[_Item], int]
) -> Iterator[list[list[_Item]]]:
    """
    Splits each rank's list of items into the same number of consecutive parts, and returns the resulting batches.

    Each batch is again a list by rank. A batch holds about `most_values` values in all, and about the same fraction of
    every rank's values, so that all ranks have work in each batch. Empty batches are left out.

    Args:
        size: Returns the number of values in an item.
    """
    totals = [sum(map(size, items)) for items in by_rank]
    count = math.ceil(sum(totals) / most_values)
    batches: list[list[list[_Item]]] = [[[] for _ in by_rank] for _ in range(count)]
    for rank, items in enumerate(by_rank):
        placed = 0
        for item in items:
            batches[placed * count // totals[rank]][rank].append(item)
            placed += size(item)
    return (batch for batch in batches if any(batch))
