"""The interface of a codec."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from .tiles import Tile, TileTable


class Codec(ABC):
    """
    Encodes tiles of a flat tensor into bytes. A tile's bytes depend on that tile alone.

    A codec is hashable, and its constructor needs no argument.
    """

    # The tests hold an average's relative error below this, at any world size.
    average_error_bound: ClassVar[float]
    # Tensors with fewer values are sent uncompressed.
    smallest_tensor: ClassVar[int] = 0
    # Whether a value's error follows its neighbours' size, so that small ones can drown.
    can_starve: ClassVar[bool] = False

    @property
    def wire(self) -> Hashable:
        """The format or the type that it writes, if fused kernels may run in place of `encode` and `decode`."""
        return None

    def salt(self, sender: int) -> int:
        """Goes into the seed of stochastic rounding, so that the ranks' errors are independent."""
        return 0

    @classmethod
    def seeded(cls, seed: int) -> "Codec":
        """Makes the codec with the option `random_seed`, which a deterministic codec ignores."""
        return cls()

    def load_kernels(self, device: torch.device) -> str:
        """Does any slow set-up for `device`. Returns a sentence on what will run there, if there is a choice."""
        return ""

    def for_averages(self) -> "Codec":
        """The codec in which an all-reduce returns its averages. It must fold a tensor as this one does."""
        return self

    def keeping_zeros(self) -> "Codec":
        """This codec if it sends each zero as zero, or else the nearest one that does."""
        return self

    def has_range_of(self, dtype: torch.dtype) -> bool:
        """Whether no value of `dtype` overflows or vanishes for its size alone. If not, tensors are scaled first."""
        return dtype != torch.float64

    def fold(self, shape: Sequence[int]) -> tuple[int, int]:
        """Views a tensor of this shape as a matrix, which is then cut into tiles. Returns its rows and columns."""
        return 1, math.prod(shape)

    def for_vectors(self, dtype: torch.dtype) -> "Codec":
        """The codec for tiles of one row and type `dtype`. Unless `fold` is overridden, every tile has one row."""
        return self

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
