"""Defines `Segment`, which describes one of the tensors that are concatenated in a flat tensor."""

import math
from typing import NamedTuple


class Segment(NamedTuple):
    """
    Describes one tensor, such as a parameter's gradient, within a flat tensor that holds several. A segment holds no
    data.

    A collective's result for a segment depends neither on the other segments nor on the segment's offset.

    Args:
        offset: The index of the tensor's first value in the flat tensor.
        shape: The tensor's dimensions in memory order, outermost first.
        key: Identifies the tensor, and seeds its stochastic rounding. Each tensor needs its own key, which must be the
            same on all ranks.
        exact: Whether the tensor is sent uncompressed, whatever the codec.
        bounds: For a reduce-scatter or an all-gather, how the tensor is divided. Rank `r` owns the values
            `bounds[r]:bounds[r + 1]`, which are its shard.
        pitch: If this is not 0, the ranks' shards are not adjacent, and the shard of rank `r` starts at
            `offset + r * pitch`. FSDP2 lays its flat tensors out in this way.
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
        """The slice of the flat tensor that holds the tensor. It is valid only if `pitch` is 0."""
        return slice(self.offset, self.offset + self.size)

    def without_pitch(self, rank: int) -> "Segment":
        """
        Returns a contiguous segment in which the shard of `rank` lies at the same place of the flat tensor as in this
        segment.

        This lets code that knows nothing of `pitch` address that one shard. The other ranks' shards are not valid in
        the result. A segment without `pitch` is returned as it is.
        """
        if not self.pitch:
            return self
        return self._replace(offset=self.offset + rank * self.pitch - self.bounds[rank], pitch=0)

    def result_slice(self, rank: int) -> slice:
        """
        Returns the slice of the flat tensor in which `rank` finds its part of this tensor's average.

        That is the rank's shard if the segment has `bounds`, and otherwise the whole tensor.
        """
        offset = self.without_pitch(rank).offset
        return slice(offset + self.bounds[rank], offset + self.bounds[rank + 1]) if self.bounds else self.indices
