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

        Kernels that know the format may then handle several codecs in one launch, in place of calls of `encode` and
        `decode`. The default, `None`, rules that out.
        """
        return None

    def salt(self, sender: int) -> int:
        """
        Returns a number that is mixed into the seed of stochastic rounding. The default is 0, for codecs that do not
        round at random.

        A codec that rounds at random returns a different number for each `sender`, a number that identifies the rank
        which encodes. The ranks' rounding errors are then independent, and partly cancel in the average.
        """
        return 0

    @classmethod
    def seeded(cls, seed: int) -> "Codec":
        """
        Returns a new instance of this compression format whose stochastic rounding uses `seed`, the value of the hook
        option `random_seed`. This default ignores the seed, as suits a format that does not round at random.
        """
        return cls()

    def load_kernels(self, device: torch.device) -> str:
        """
        Does any slow set-up for `device` ahead of training, such as compiling kernels.

        Returns a sentence that tells the user which kernels will run, for the line printed when the hook is installed.
        The default does nothing and returns an empty string, as suits a codec with only one implementation.
        """
        return ""

    def for_averages(self) -> "Codec":
        """
        Returns the codec (compression format) for the second half of an all-reduce, in which the ranks send each other
        the finished averages.

        The default is this codec. Another codec must view each tensor as the same matrix (see `fold`), because both
        halves cut the tensors into the same blocks.
        """
        return self

    def keeping_zeros(self) -> "Codec":
        """
        Returns a codec (compression format) under which every zero arrives as exactly zero, for gradients of which the
        training script sets parts to zero with a mask.

        That is this codec if it keeps zeros itself, and otherwise the most similar codec that does.
        """
        return self

    def has_range_of(self, dtype: torch.dtype) -> bool:
        """
        Returns whether the codec can carry every magnitude that `dtype` can hold, without overflow or underflow.

        If the codec cannot, the caller scales each tensor into the codec's range before encoding. The default answer
        is yes for every type but float64.
        """
        return dtype != torch.float64

    def fold(self, shape: Sequence[int]) -> tuple[int, int]:
        """
        Returns `(rows, columns)`, the shape of the matrix to which a tensor of `shape` is reshaped for compression.

        That matrix is then cut into rectangular blocks, which are encoded one by one. By default the matrix is a
        single row.
        """
        return 1, math.prod(shape)

    def for_vectors(self, dtype: torch.dtype) -> "Codec":
        """
        Returns the codec (compression format) to use in place of this one for a tensor of type `dtype` that `fold`
        reshapes to a single row. The default is this codec.

        A codec that keeps a scale for each row and column of a matrix needs such a fallback for vectors. Unless `fold`
        is overridden, every tensor is reshaped to a single row.
        """
        return self

    @abstractmethod
    def encoded_bytes(self, tile: Tile) -> int:
        """
        Returns the number of bytes that `encode` writes for `tile`, a rectangular block of a tensor's values. The
        number cannot depend on the tile's values.
        """

    @abstractmethod
    def encode(self, values: Tensor, table: TileTable, payload: Tensor, sender: int) -> None:
        """
        Compresses each tile (a rectangular block of `values`) that `table` lists, and writes the tile's bytes into
        `payload`.

        Args:
            values: The flat tensor that holds the tiles' values.
            table: Says where each tile lies in `values`, and where its bytes start in `payload`.
            payload: A vector of `uint8`.
            sender: Identifies the rank that encodes. A codec that rounds at random draws different random numbers for
                each sender.
        """

    @abstractmethod
    def decode(self, payloads: Tensor, table: TileTable, out: Tensor, factor: float = 1.0) -> None:
        """
        Decodes the compressed bytes that one or more ranks have sent, and writes `factor` times the sum of the decoded
        values into `out`.

        The result must be bit-identical on every machine, or the ranks' weights would drift apart.

        Args:
            payloads: A `uint8` matrix `[senders, bytes]`. Each row is what `encode` wrote on one sender.
            table: Says where each tile (a rectangular block of values) lies in `out`, and where its bytes start in a
                row of `payloads`.
            out: A flat tensor. Values outside the table's tiles stay as they are.
        """
