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
        """
        The slice of the flat tensor that holds the tensor. It is valid only if the tensor lies in one piece (`pitch`
        is 0), which is not so in FSDP2's layout.
        """
        return slice(self.offset, self.offset + self.size)

    def without_pitch(self, rank: int) -> "Segment":
        """
        Returns a description of this tensor as if it lay in one piece, with the offset shifted so that the slice which
        `rank` owns stays at its true place in the flat tensor.

        In FSDP2's layout, the ranks' slices of a tensor start `pitch` values apart, with other tensors in between. The
        result lets code that expects one piece address the slice of `rank`. The other ranks' slices are not valid in
        the result. If `pitch` is 0, `self` is returned.
        """
        if not self.pitch:
            return self
        return self._replace(offset=self.offset + rank * self.pitch - self.bounds[rank], pitch=0)

    def result_slice(self, rank: int) -> slice:
        """
        Returns the slice of the flat tensor in which `rank` finds its part of this tensor's average.

        For a reduce-scattered tensor, which has `bounds`, that is the tensor's values `bounds[rank]:bounds[rank + 1]`.
        Otherwise it is the whole tensor.
        """
        offset = self.without_pitch(rank).offset
        return slice(offset + self.bounds[rank], offset + self.bounds[rank + 1]) if self.bounds else self.indices
