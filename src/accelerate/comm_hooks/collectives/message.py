"""Lays encoded tiles out in the bytes that one collective moves."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from ..codecs.base import Codec
from ..codecs.tables import CodecTables
from ..codecs.tiles import Tile, TileTable
from ..config.schema import load
from ..config.table import FEATURES


# The tiles that one rank owns, each with its codec.
Shard = list[tuple[Codec, Tile]]
# Each codec's bytes start at a multiple of this, so that they can be viewed as any type.
_ALIGNMENT = 8


@cache
def _tables_class() -> type[CodecTables]:
    return next((load(feature.codec_tables) for feature in FEATURES if feature.codec_tables), CodecTables)


class Message:
    """The encodings of `shards`, one after the other. `sizes` holds the bytes of each."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        tiles: defaultdict[Codec, list[Tile]] = defaultdict(list)
        starts: defaultdict[Codec, list[int]] = defaultdict(list)
        self.sizes: list[int] = []
        end = 0
        for shard in shards:
            shard_start = end
            for codec in dict.fromkeys(codec for codec, _ in shard):
                for tile in (tile for its_codec, tile in shard if its_codec == codec):
                    tiles[codec].append(tile)
                    starts[codec].append(end)
                    end += codec.encoded_bytes(tile)
                end += -end % _ALIGNMENT
            self.sizes.append(end - shard_start)
        self._bytes = end
        self.tables = _tables_class()({codec: TileTable(tiles[codec], starts[codec]) for codec in tiles})

    def empty(self, senders: int, device: torch.device) -> Tensor:
        """Room for this message from each of `senders`."""
        return torch.empty(senders, self._bytes, dtype=torch.uint8, device=device)
