"""
Decides where the encoding of each tile (a block of a tensor that is encoded on its own) lies in the bytes that one
transfer moves.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..codecs.base import Codec
from ..codecs.tables import CodecTables
from ..codecs.tiles import Tile, TileTable
from ..runtime.buffers import aligned
from .fused import fastest_subclass


# A shard: the tiles that one rank owns, each with the codec in which it is sent.
Shard = list[tuple[Codec, Tile]]


def _laid_out(shard: Shard) -> Iterator[tuple[Codec, Tile, int, int]]:
    """
    Yields `(codec, tile, start, stop)` for each tile (a block of a tensor that is encoded on its own) in `shard`, the
    list of one rank's tiles with their codecs. `start:stop` is the range of bytes that the tile's encoding takes in
    that rank's part of a message.

    The tiles of one codec follow each other without gaps. Each codec's first tile starts at a multiple of 16 bytes.
    """
    end = 0
    for codec in dict.fromkeys(codec for codec, _ in shard):
        end = aligned(end)
        for tile in (tile for its_codec, tile in shard if its_codec == codec):
            start, end = end, end + codec.encoded_bytes(tile)
            yield codec, tile, start, end


def bytes_per_shard(shards: Sequence[Shard], evenly: bool = False) -> list[int]:
    """
    Returns the number of bytes that each of `shards` takes when encoded, rounded up to a multiple of 16. A shard lists
    the tiles (blocks of tensors) that one rank owns, each with its codec.

    With `evenly`, every shard gets the size of the largest, as the backend's collectives require.
    """
    sizes = [aligned(max((end for *_, end in _laid_out(shard)), default=0)) for shard in shards]
    return [max(sizes)] * len(sizes) if evenly else sizes


class Message:
    """
    The layout of a byte buffer that holds the encodings of `shards`, one shard after the other. It holds no data
    itself.

    Args:
        shards: For each rank, the tiles (blocks of values) that the rank owns, with their codecs.
        sizes: The number of bytes to reserve for each shard. Defaults to `bytes_per_shard(shards)`. Any extra bytes
            are padding, and may hold anything.
        is_one_shard: Whether `shards` has been cut down to the one entry of this rank. GPU kernels use this hint to
            divide their work.

    Attributes:
        bytes: The total size of the buffer.
        tables: The `CodecTables` object whose `encode` writes a flat tensor into such a buffer, and whose `decode`
            reads the buffer back.
        has_padding: Whether some bytes belong to no tile. Encoding does not write those bytes.
    """

    def __init__(self, shards: Sequence[Shard], sizes: list[int] | None = None, is_one_shard: bool = False) -> None:
        tiles: defaultdict[Codec, list[Tile]] = defaultdict(list)
        starts: defaultdict[Codec, list[int]] = defaultdict(list)
        self.sizes, self.bytes = sizes or bytes_per_shard(shards), 0
        for shard, size in zip(shards, self.sizes, strict=True):
            for codec, tile, start, _ in _laid_out(shard):
                tiles[codec].append(tile)
                starts[codec].append(self.bytes + start)
            self.bytes += size
        self.has_padding = self.bytes > sum(codec.encoded_bytes(tile) for shard in shards for codec, tile in shard)
        self.tables = fastest_subclass(CodecTables)(
            {codec: TileTable(tiles[codec], starts[codec]) for codec in tiles}, is_one_shard
        )
