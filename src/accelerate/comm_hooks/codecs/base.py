"""The interface of a codec."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from .tiles import Tile, TileTable


class Codec(ABC):
    """Encodes tiles of a flat tensor into bytes. A tile's bytes depend on that tile alone."""

    # Tensors with fewer values travel exact.
    smallest_tensor: ClassVar[int] = 0

    def fold(self, shape: Sequence[int]) -> tuple[int, int]:
        """The rows and columns of the matrix that a tensor's tiles are cut from."""
        return 1, math.prod(shape)

    @abstractmethod
    def for_vectors(self, dtype: torch.dtype) -> "Codec":
        """The codec for tiles of one row, whose values are of type `dtype`."""

    @abstractmethod
    def encoded_bytes(self, tile: Tile) -> int:
        """The length of the tile's encoding."""

    @abstractmethod
    def encode(self, values: Tensor, table: TileTable, payload: Tensor, sender: int) -> None:
        """Writes the tiles of `values` into the bytes `payload`. A random codec draws anew for each `sender`."""

    @abstractmethod
    def decode(self, payloads: Tensor, table: TileTable, out: Tensor, factor: float = 1.0) -> None:
        """
        Fills the tiles of `out` with `factor` times the sum of what the rows of `payloads`, `[senders, bytes]`, hold.
        The result has the same bits on every machine.
        """
