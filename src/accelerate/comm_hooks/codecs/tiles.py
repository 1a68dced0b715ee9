"""Defines tiles, the rectangular blocks of a matrix that are compressed one by one, and cuts matrices into tiles."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy
from torch import Tensor


# The usual height and width of a tile. A quantizer sends a scale for each row and column of a tile, so larger tiles
# would need fewer scales. But a tile should fit in a CPU's cache.
_SIDE = 256


class Tile(NamedTuple):
    """
    The position of a rectangular block of values within a flat tensor. A tile holds no data itself.

    The value in row `i` and column `j` of the tile is `flat[offset + i * stride + j]`.

    Args:
        key: Seeds the stochastic rounding of the tile's values. The key depends on which model parameter the values
            belong to and on the tile's position within that parameter, but not on where the parameter lies in the flat
            tensor.
    """

    offset: int
    rows: int
    columns: int
    stride: int
    key: int = 0

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def of(self, flat: Tensor) -> Tensor:
        """
        Returns the rectangular block of values that this tile describes, as a view `[rows, columns]` of the contiguous
        vector `flat`.
        """
        return flat.as_strided((self.rows, self.columns), (self.stride, 1), flat.storage_offset() + self.offset)

    def crop(self, top: int, bottom: int, left: int, right: int) -> "Tile":
        """
        Returns the tile (a rectangular block of a flat tensor) that covers `[top:bottom, left:right]` of this tile.

        The new tile's `key`, which seeds stochastic rounding, grows by the same amount as its `offset`, modulo 2**32.
        """
        shift = top * self.stride + left
        return Tile(self.offset + shift, bottom - top, right - left, self.stride, (self.key + shift) % 2**32)


def split_evenly(tile: Tile, count: int) -> list[Tile]:
    """
    Splits `tile`, a rectangular block of a tensor's values, into at most `count` blocks of about equal size, so that
    several ranks can each average one.

    Each cut divides the longer side, which keeps the parts as square as possible.
    """
    count = min(count, tile.size)
    if count == 1:
        return [tile]
    first = count // 2
    cut = max(round(max(tile.rows, tile.columns) * first / count), 1)
    if tile.rows >= tile.columns:
        halves = tile.crop(0, cut, 0, tile.columns), tile.crop(cut, tile.rows, 0, tile.columns)
    else:
        halves = tile.crop(0, tile.rows, 0, cut), tile.crop(0, tile.rows, cut, tile.columns)
    return split_evenly(halves[0], first) + split_evenly(halves[1], count - first)


def split_into_tiles(matrix: Tile) -> Iterator[Tile]:
    """
    Cuts `matrix`, which describes where a matrix lies in a flat tensor, into tiles: the rectangular blocks that are
    compressed one by one. Yields the tiles from left to right, and then from top to bottom.

    A tile is usually 256 by 256 values. If the matrix has at most 128 values in one direction, its tiles are longer in
    the other. The last tile in each direction also takes the remainder, so that no thin tile is left over.
    """

    def edges(length: int, across: int) -> Iterable[tuple[int, int]]:
        """
        Returns `(start, stop)` for each block into which a matrix's side of `length` values is cut.

        `across` is the length of the matrix's other side. A block is 256 values long, or a multiple of that if
        `across` is at most 128. The last block also takes the remainder, and a short side gives a single block.
        """
        step = _SIDE * max(_SIDE // across, 1)
        return pairwise([*range(0, max(length - step, 0) + 1, step), length])

    for top, bottom in edges(matrix.rows, matrix.columns):
        for left, right in edges(matrix.columns, matrix.rows):
            yield matrix.crop(top, bottom, left, right)


class TileTable:
    """
    A list of tiles (blocks of values in a flat tensor), each with the position of its encoded bytes in a payload (the
    byte buffer that is sent to other ranks).

    Iterating over the table yields pairs of a tile and the index of its first byte.

    Args:
        starts: For each tile, the index of the tile's first byte in the payload.

    Attributes:
        derived: A cache in which a codec (compression format) may keep what it has computed from the tiles, under a
            key of its choice.
    """

    def __init__(self, tiles: Sequence[Tile], starts: Sequence[int]) -> None:
        self.tiles = tiles
        self.starts = starts
        self.derived: dict[object, list] = {}

    def __iter__(self) -> Iterator[tuple[Tile, int]]:
        return zip(self.tiles, self.starts)

    @cached_property
    def array(self) -> numpy.ndarray:
        """
        The table as an `int64` array for kernels, with one row for each tile (a rectangular block of a flat tensor).

        A row is `(offset, rows, columns, stride, key, start)`. The first four locate the block in the flat tensor,
        `key` seeds its stochastic rounding, and `start` is the index of its first encoded byte in the buffer that is
        sent.
        """
        return numpy.array([(*tile, start) for tile, start in self], dtype=numpy.int64).reshape(-1, 6)
