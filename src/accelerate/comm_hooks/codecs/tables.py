"""Encodes and decodes the tiles of one payload, which may be in several codecs."""

from collections.abc import Mapping

from torch import Tensor

from .base import Codec
from .tiles import TileTable


class CodecTables:
    """
    The tiles of one payload, by codec. It calls each codec in turn.

    Args:
        is_one_shard: Whether they are one rank's shard of a message, and so few. A kernel may then divide each.
    """

    def __init__(self, tables: Mapping[Codec, TileTable], is_one_shard: bool = False) -> None:
        self._tables = tables
        self._is_one_shard = is_one_shard

    def encode(self, flat: Tensor, payload: Tensor, sender: int) -> None:
        for codec, table in self._tables.items():
            codec.encode(flat, table, payload, sender)

    def decode(self, payloads: Tensor, flat: Tensor) -> None:
        """Writes into `flat` the mean of the rows of `payloads`."""
        for codec, table in self._tables.items():
            codec.decode(payloads, table, flat, factor=1 / len(payloads))
