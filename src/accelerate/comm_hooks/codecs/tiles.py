"""Cuts a flat tensor's matrices into tiles, which are what a codec encodes."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy
from torch import Tensor


# Longer sides would spread the scales over more values, but a tile should stay in a CPU's cache.
_SIDE = 256


class Tile(NamedTuple):
    """
    A rectangle of values in a flat tensor.

    Args:
        offset: The index of its first value.
        stride: The distance between the starts of two rows.
        key: Seeds its stochastic rounding. It does not depend on where its matrix lies in the flat tensor.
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
        """Its values, as a view `[rows, columns]` of a contiguous tensor."""
        return flat.as_strided((self.rows, self.columns), (self.stride, 1), flat.storage_offset() + self.offset)

    def crop(self, top: int, bottom: int, left: int, right: int) -> "Tile":
        shift = top * self.stride + left
        return Tile(self.offset + shift, bottom - top, right - left, self.stride, (self.key + shift) % 2**32)


def split_evenly(tile: Tile, count: int) -> list[Tile]:
    """Splits `tile` into at most `count` tiles of about equal size, as square as possible."""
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
    """Yields tiles of about 256 by 256 values, longer if the matrix is narrow. Edge tiles absorb the remainder."""

    def edges(length: int, across: int) -> Iterable[tuple[int, int]]:
        step = _SIDE * max(_SIDE // across, 1)
        return pairwise([*range(0, max(length - step, 0) + 1, step), length])

    for top, bottom in edges(matrix.rows, matrix.columns):
        for left, right in edges(matrix.columns, matrix.rows):
            yield matrix.crop(top, bottom, left, right)


class TileTable:
    """
    Tiles, and where their encoded bytes lie in a payload.

    Args:
        starts: The index in the payload of each tile's first byte.

    Attributes:
        derived: A codec may keep here, under a key of its own, what it has worked out from the tiles.
    """

    def __init__(self, tiles: Sequence[Tile], starts: Sequence[int]) -> None:
        self.tiles = tiles
        self.starts = starts
        self.derived: dict[object, list] = {}

    def __iter__(self) -> Iterator[tuple[Tile, int]]:
        return zip(self.tiles, self.starts)

    @cached_property
    def array(self) -> numpy.ndarray:
        """For a kernel: a row for each tile, with its fields and then its start."""
        return numpy.array([(*tile, start) for tile, start in self], dtype=numpy.int64).reshape(-1, 6)
