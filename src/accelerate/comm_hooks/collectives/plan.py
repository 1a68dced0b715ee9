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


# A tensor is not cut into smaller parts, since each part needs scales of its own.
SMALLEST_PART = 1024
_Item = TypeVar("_Item")
# Odd, so that distinct keys give distinct 32-bit salts.
_KEY_MULTIPLIER = 0xC2B2AE35


class Piece(NamedTuple):
    """
    The values `start:stop` of a segment.

    Args:
        owner: The rank that must own them, if that is not left to `partition`.
        rows: If above 1, the piece is a rectangle: `start:stop` is its first row, and each next lies `stride` further.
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


def pieces_by_bounds(segments: Iterable[Segment]) -> list[Piece]:
    """The shards that the segments' `bounds` prescribe."""
    return [
        Piece(segment.around(rank), start, stop, rank)
        for segment in segments
        for rank, (start, stop) in enumerate(pairwise(segment.bounds))
    ]


def _matrix(segment: Segment, codec: Codec) -> tuple[Codec, Tile]:
    """The codec that `segment` travels in, and the segment as that codec folds it."""
    codec = EXACT if segment.exact or segment.size < codec.smallest_tensor else codec
    rows, columns = codec.fold(segment.shape)
    return codec, Tile(segment.offset, rows, columns, columns, segment.key * _KEY_MULTIPLIER % 2**32)


def _tiles(codec: Codec, part: Tile, dtype: torch.dtype) -> Shard:
    return [(codec if part.rows > 1 else codec.for_vectors(dtype), tile) for tile in split_into_tiles(part)]


def _rectangles(matrix: Tile, piece: Piece) -> list[Tile]:
    """Covers a piece with parts of `matrix`. A stretch takes the end of a row, whole rows, and the start of a row."""
    (top, left), (bottom, right) = divmod(piece.start, matrix.columns), divmod(piece.stop, matrix.columns)
    if piece.rows > 1:
        width = piece.stop - piece.start
        if matrix.rows > 1:
            return [matrix.part(top, top + piece.rows, left, left + width)]
        starts = range(left, left + piece.rows * piece.stride, piece.stride)
        return [matrix.part(0, 1, start, start + width) for start in starts]
    if top == bottom:
        return [matrix.part(top, top + 1, left, right)]
    return [
        matrix.part(top, top + (left > 0), left, matrix.columns),
        matrix.part(top + (left > 0), bottom, 0, matrix.columns),
        matrix.part(bottom, bottom + 1, 0, right),
    ]


def partition(pieces: Iterable[Piece], codec: Codec, dtype: torch.dtype, ranks: int) -> list[Shard]:
    """
    A shard for each rank. Pieces without an owner are spread so that the shards have about equal bytes, and where one
    is cut depends on that piece alone.
    """
    shards: list[Shard] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for piece in (piece for piece in pieces if piece.size):
        its_codec, matrix = _matrix(piece.segment, codec)
        for rectangle in (part for part in _rectangles(matrix, piece) if part.size):
            if piece.owner is not None:
                shards[piece.owner] += _tiles(its_codec, rectangle, dtype)
                continue
            parts = split_evenly(rectangle, min(ranks, max(rectangle.size // SMALLEST_PART, 1)))
            for rank, part in zip(sorted(range(ranks), key=loads.__getitem__), parts):
                tiles = _tiles(its_codec, part, dtype)
                shards[rank] += tiles
                loads[rank] += sum(codec.encoded_bytes(tile) for codec, tile in tiles)
    return shards


def for_averages(shards: Iterable[Shard], codec: Codec) -> list[Shard]:
    """The same tiles, with the codec for the way back in place of `codec`."""
    back = codec.for_averages()
    return [[(back if its_codec is codec else its_codec, tile) for its_codec, tile in shard] for shard in shards]


def in_batches(
    shares: Sequence[Sequence[_Item]], most_values: int, size: Callable[[_Item], int]
) -> Iterator[list[list[_Item]]]:
    """Splits all ranks' shares alike, into batches of about `most_values` values in all."""
    totals = [sum(map(size, share)) for share in shares]
    count = math.ceil(sum(totals) / most_values)
    batches: list[list[list[_Item]]] = [[[] for _ in shares] for _ in range(count)]
    for rank, share in enumerate(shares):
        dealt = 0
        for item in share:
            batches[dealt * count // totals[rank]][rank].append(item)
            dealt += size(item)
    return (batch for batch in batches if any(batch))
