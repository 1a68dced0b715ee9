"""Describes the tensors that lie side by side in a flat tensor."""

import math
from typing import NamedTuple

from torch import Tensor


class Segment(NamedTuple):
    """
    One tensor within a flat tensor. Its result depends on no other segment, nor on its offset.

    Args:
        offset: The index of its first value.
        shape: Its dimensions in memory order, outermost first.
        key: Sets its random draws apart from other segments'. All ranks must give the same.
        exact: Whether it travels in its own type, whatever the codec.
        bounds: For a reduce-scatter: rank `r`'s shard is its values `bounds[r]:bounds[r + 1]`.
    """

    offset: int
    shape: tuple[int, ...]
    key: int = 0
    exact: bool = False
    bounds: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def split(self, flat: Tensor, rank: int) -> list[Tensor]:
        """Views of its values before `rank`'s shard, in it, and after it."""
        start, stop = self.bounds[rank : rank + 2]
        return flat[self.offset : self.offset + self.size].split([start, stop - start, self.size - stop])
