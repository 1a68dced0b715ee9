"""Encodes and decodes a whole payload, whose tiles may use different codecs."""

from collections.abc import Mapping

from torch import Tensor

from .base import Codec
from .tiles import TileTable


class CodecTables:
    """
    Encodes or decodes all tiles (blocks of values) of one payload, by calling each of the payload's codecs in turn.

    A payload can mix codecs, as when matrices are quantized and biases are sent exactly. A feature may provide a
    subclass that handles all codecs in one kernel launch.

    Args:
        tables: For each codec, the tiles that use the codec and where their bytes lie in the payload.
        is_one_shard: Whether the tiles are only one rank's share of a message. Such tiles are few, so a GPU kernel may
            divide each tile further to keep the GPU busy.
    """

    def __init__(self, tables: Mapping[Codec, TileTable], is_one_shard: bool = False) -> None:
        self._tables = tables
        self._is_one_shard = is_one_shard

    def encode(self, flat: Tensor, payload: Tensor, sender: int) -> None:
        """Writes the encodings of the tiles of `flat` into the bytes `payload`. `sender` seeds any random rounding."""
        for codec, table in self._tables.items():
            codec.encode(flat, table, payload, sender)

    def decode(self, payloads: Tensor, flat: Tensor) -> None:
        """Decodes each row of `payloads`, a matrix `[senders, bytes]`, and writes the senders' mean into `flat`."""
        for codec, table in self._tables.items():
            codec.decode(payloads, table, flat, factor=1 / len(payloads))
