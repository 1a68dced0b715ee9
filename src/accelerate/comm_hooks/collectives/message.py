"""Lays encoded tiles out in the bytes that one collective moves."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..codecs.base import Codec
from ..codecs.tables import CodecTables
from ..codecs.tiles import Tile, TileTable
from ..runtime.buffers import aligned
from .fused import fastest


# The tiles that one rank owns, each with its codec.
Shard = list[tuple[Codec, Tile]]


def _laid_out(shard: Shard) -> Iterator[tuple[Codec, Tile, int, int]]:
    """Each tile with its first byte and the one after its last. Each codec's tiles are together, and start aligned."""
    end = 0
    for codec in dict.fromkeys(codec for codec, _ in shard):
        end = aligned(end)
        for tile in (tile for its_codec, tile in shard if its_codec == codec):
            yield codec, tile, end, (end := end + codec.encoded_bytes(tile))


def room_for(shards: Sequence[Shard], evenly: bool = False) -> list[int]:
    """The bytes that each shard takes in a message. With `evenly`, all take as many as the largest."""
    sizes = [aligned(max((end for *_, end in _laid_out(shard)), default=0)) for shard in shards]
    return [max(sizes)] * len(sizes) if evenly else sizes


class Message:
    """
    The encodings of `shards`, one after the other.

    Args:
        sizes: The bytes that each shard takes, if more than `room_for` gives. The rest may hold anything.
        is_one_shard: As for `CodecTables`.

    Attributes:
        has_padding: Whether some of its bytes belong to no tile, so that encoding leaves them as they were.
    """

    def __init__(self, shards: Sequence[Shard], sizes: list[int] | None = None, is_one_shard: bool = False) -> None:
        tiles: defaultdict[Codec, list[Tile]] = defaultdict(list)
        starts: defaultdict[Codec, list[int]] = defaultdict(list)
        self.sizes, self.bytes = sizes or room_for(shards), 0
        for shard, size in zip(shards, self.sizes, strict=True):
            for codec, tile, start, _ in _laid_out(shard):
                tiles[codec].append(tile)
                starts[codec].append(self.bytes + start)
            self.bytes += size
        self.has_padding = self.bytes > sum(codec.encoded_bytes(tile) for shard in shards for codec, tile in shard)
        self.tables = fastest(CodecTables)(
            {codec: TileTable(tiles[codec], starts[codec]) for codec in tiles}, is_one_shard
        )
