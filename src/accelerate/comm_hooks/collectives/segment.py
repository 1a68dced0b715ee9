"""Describes the tensors that lie side by side in a flat tensor."""

import math
from typing import NamedTuple


class Segment(NamedTuple):
    """
    One tensor within a flat tensor. A collective's result for it depends on no other segment, nor on its offset.

    Args:
        offset: The index of its first value.
        shape: Its dimensions in memory order, outermost first.
        key: Seeds its stochastic rounding. Each segment needs its own, and all ranks must give the same.
        exact: Whether it is sent uncompressed, whatever the codec.
        bounds: For a reduce-scatter or an all-gather: rank `r`'s shard is its values `bounds[r]:bounds[r + 1]`.
        pitch: If set, the shards lie apart, as FSDP2's do: rank `r`'s starts at `offset + r * pitch`.
    """

    offset: int
    shape: tuple[int, ...]
    key: int = 0
    exact: bool = False
    bounds: tuple[int, ...] = ()
    pitch: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def indices(self) -> slice:
        return slice(self.offset, self.offset + self.size)

    def around(self, rank: int) -> "Segment":
        """The same segment without `pitch`, shifted so that `rank`'s shard stays where it is."""
        if not self.pitch:
            return self
        return self._replace(offset=self.offset + rank * self.pitch - self.bounds[rank], pitch=0)

    def kept_by(self, rank: int) -> slice:
        """Where `rank` finds its result: in its shard, or without `bounds` in the whole segment."""
        offset = self.around(rank).offset
        return slice(offset + self.bounds[rank], offset + self.bounds[rank + 1]) if self.bounds else self.indices
