"""Encodes and decodes a whole message between ranks, whose blocks of values may use different compression formats."""

from collections.abc import Mapping

from torch import Tensor

from .base import Codec
from .tiles import TileTable


class CodecTables:
    """
    Encodes or decodes all tiles (blocks of values) of one payload (a byte buffer that is sent to other ranks), by
    calling each codec (compression format) that the tiles use in turn.

    A payload can mix codecs, as when matrices are quantized and biases are sent exactly. A feature may provide a
    subclass that handles all codecs in one kernel launch.

    Args:
        tables: For each codec, the tiles that use the codec and where their bytes lie in the payload.
        is_one_shard: Whether the tiles are only the share of the values that one rank is responsible for averaging.
            Such tiles are few, so a GPU kernel may divide each tile further to keep the GPU busy.
    """

    def __init__(self, tables: Mapping[Codec, TileTable], is_one_shard: bool = False) -> None:
        self._tables = tables
        self._is_one_shard = is_one_shard

    def encode(self, flat: Tensor, payload: Tensor, sender: int) -> None:
        """
        Compresses the blocks of the flat tensor `flat` that this object lists, each in its own format, into the
        `uint8` vector `payload`.

        `sender` identifies the rank that encodes, and goes into the seed of any stochastic rounding.
        """
        for codec, table in self._tables.items():
            codec.encode(flat, table, payload, sender)

    def decode(self, payloads: Tensor, flat: Tensor) -> None:
        """
        Decodes `payloads`, a `uint8` matrix with one row for each sending rank, and writes the senders' mean into the
        flat tensor `flat`. Only the blocks of `flat` that this object lists are written.
        """
        for codec, table in self._tables.items():
            codec.decode(payloads, table, flat, factor=1 / len(payloads))
