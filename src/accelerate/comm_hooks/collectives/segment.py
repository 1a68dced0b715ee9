"""Describes the tensors that lie side by side in a flat tensor."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor


class Span(NamedTuple):
    """A range of a flat tensor."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def of(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.stop]


def join_spans(spans: Iterable[Span]) -> list[Span]:
    """Merges each span into the one before it, if the two touch."""
    joined: list[Span] = []
    for span in spans:
        if joined and joined[-1].stop == span.start:
            joined[-1] = Span(joined[-1].start, span.stop)
        else:
            joined.append(span)
    return joined


class Segment(NamedTuple):
    """
    One tensor within a flat tensor. Its result depends on no other segment, nor on its offset.

    Args:
        offset: The index of its first value.
        shape: Its dimensions in memory order, outermost first.
        key: Sets its random draws apart from other segments'. All ranks must give the same.
        exact: Whether it travels in its own type, whatever the codec.
        bounds: For a reduce-scatter: rank `r`'s shard is its values `bounds[r]:bounds[r + 1]`.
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
    def span(self) -> Span:
        return Span(self.offset, self.offset + self.size)

    def around(self, rank: int) -> "Segment":
        """The segment as if all of it lay in one stretch, which has `rank`'s shard where that really is."""
        if not self.pitch:
            return self
        return self._replace(offset=self.offset + rank * self.pitch - self.bounds[rank], pitch=0)

    def kept_by(self, rank: int) -> Span:
        """Where `rank` finds its result: in its shard, or without `bounds` in the whole segment."""
        offset = self.around(rank).offset
        return Span(offset + self.bounds[rank], offset + self.bounds[rank + 1]) if self.bounds else self.span

    def split(self, flat: Tensor, rank: int) -> list[Tensor]:
        """Views of its values before `rank`'s shard, in it, and after it."""
        start, stop = self.bounds[rank : rank + 2]
        return flat[self.offset : self.offset + self.size].split([start, stop - start, self.size - stop])
