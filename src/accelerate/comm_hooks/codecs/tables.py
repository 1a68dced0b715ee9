"""Encodes and decodes the tiles of one payload, which may be in several codecs."""

from collections.abc import Mapping
from typing import Self

from torch import Tensor

from .base import Codec
from .tiles import TileTable


class CodecTables:
    """The tiles of one payload, by codec. It calls each codec in turn."""

    def __init__(self, tables: Mapping[Codec, TileTable]) -> None:
        self._tables = tables

    def fuses(self, flat: Tensor) -> bool:
        """Whether one kernel launch takes all tiles."""
        return False

    def encode(self, flat: Tensor, payload: Tensor, sender: int) -> None:
        for codec, table in self._tables.items():
            codec.encode(flat, table, payload, sender)

    def decode(self, payloads: Tensor, flat: Tensor) -> None:
        """Writes into `flat` the mean of the rows of `payloads`."""
        for codec, table in self._tables.items():
            codec.decode(payloads, table, flat, factor=1 / len(payloads))

    def recode(self, payloads: Tensor, flat: Tensor, back: Self, payload: Tensor, sender: int) -> None:
        """`decode`, and then `back.encode`. `back` must list the same tiles in the same order."""
        self.decode(payloads, flat)
        back.encode(flat, payload, sender)
