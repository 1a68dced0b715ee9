"""Defines `Codec`, the interface of every compression format that keeps no state between steps."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from .tiles import Tile, TileTable


class Codec(ABC):
    """
    A compression format: encodes the values of a flat tensor into bytes, and decodes them again.

    A codec works on tiles, which are rectangular blocks of one tensor's values. The bytes of a tile must not depend on
    any other tile.

    A subclass must implement `encoded_bytes`, `encode` and `decode`. Its instances must be hashable, and its
    constructor must work without arguments.
    """

    # The relative error that an average may have under this codec, at any world size. The tests check this bound.
    average_error_bound: ClassVar[float]
    # Tensors with fewer values are sent uncompressed.
    smallest_tensor: ClassVar[int] = 0
    # Whether a value's error depends on the size of its neighbours, so that a small value beside large ones can be
    # lost. `averaging/lost_values.py` watches for that.
    loses_small_values: ClassVar[bool] = False

    @property
    def wire(self) -> Hashable:
        """
        The format of the encoded bytes: a `torch.dtype` for a cast, or a description of a quantized format.

        Fused kernels that know the format may run in place of `encode` and `decode`. The default, `None`, rules that
        out.
        """
        return None

    def salt(self, sender: int) -> int:
        """
        Returns a number that is mixed into the seed of stochastic rounding.

        A codec that rounds at random returns a different number for each `sender`. The ranks' rounding errors are then
        independent, and partly cancel in the average.
        """
        return 0

    @classmethod
    def seeded(cls, seed: int) -> "Codec":
        """
        Returns a new codec whose random rounding uses `seed`, which is the option `random_seed`. A deterministic codec
        ignores the seed.
        """
        return cls()

    def load_kernels(self, device: torch.device) -> str:
        """
        Does any slow set-up for `device` ahead of training, such as compiling kernels.

        Returns a sentence for the start-up line that says which kernels will run, or an empty string if the codec has
        only one implementation.
        """
        return ""

    def for_averages(self) -> "Codec":
        """
        Returns the codec for the second half of an all-reduce, in which the ranks send each other the finished
        averages.

        The default is this codec. Another codec must have the same `fold`, because both halves use the same tiles.
        """
        return self

    def keeping_zeros(self) -> "Codec":
        """
        Returns a codec under which every zero arrives as exactly zero, for gradients that the script masks.

        That is this codec if it keeps zeros itself, and otherwise the most similar codec that does.
        """
        return self

    def has_range_of(self, dtype: torch.dtype) -> bool:
        """
        Returns whether the codec can carry every magnitude that `dtype` can hold, without overflow or underflow.

        If the codec cannot, the collective scales each tensor into the codec's range before encoding.
        """
        return dtype != torch.float64

    def fold(self, shape: Sequence[int]) -> tuple[int, int]:
        """
        Returns the rows and columns of the matrix as which the codec views a tensor of `shape`.

        That matrix is what gets cut into tiles. By default it is a single row.
        """
        return 1, math.prod(shape)

    def for_vectors(self, dtype: torch.dtype) -> "Codec":
        """
        Returns the codec to use in place of this codec for values that form a single row and have the type `dtype`.

        A codec that scales by rows and columns needs a fallback for vectors. Unless `fold` is overridden, every tensor
        counts as a single row.
        """
        return self

    @abstractmethod
    def encoded_bytes(self, tile: Tile) -> int:
        """
        Returns the number of bytes that `encode` writes for `tile`. The number cannot depend on the tile's values.
        """

    @abstractmethod
    def encode(self, values: Tensor, table: TileTable, payload: Tensor, sender: int) -> None:
        """
        Encodes each tile that `table` lists, and writes the tile's bytes into `payload`.

        Args:
            values: The flat tensor that holds the tiles' values.
            table: Says where each tile lies in `values`, and where its bytes start in `payload`.
            payload: A vector of `uint8`.
            sender: Identifies who is encoding. A codec that rounds at random draws other numbers for each sender.
        """

    @abstractmethod
    def decode(self, payloads: Tensor, table: TileTable, out: Tensor, factor: float = 1.0) -> None:
        """
        Decodes the payloads of several senders, and writes `factor` times their sum into `out`.

        The result must be bit-identical on every machine, or the ranks' weights would drift apart.

        Args:
            payloads: A `uint8` matrix `[senders, bytes]`. Each row is what `encode` wrote on one sender.
            table: Says where each tile's bytes start in a row, and where the tile lies in `out`.
            out: A flat tensor. Values outside the table's tiles stay as they are.
        """
