"""All-reduce by the backend itself, in the values' own type or in 16 bits."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..codecs.cast import CastCodec
from ..runtime.executor import Job
from .encoded import EncodedCollective
from .segment import Segment


class CastCollective(EncodedCollective):
    """
    Averages with the backend's own all-reduce. Its reduce-scatter and all-gather are inherited, since not every
    backend's take uneven shards.
    """

    _codec: CastCodec

    def all_reduce(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for exact, wire in ((False, self._codec.for_vectors(flat.dtype).dtype), (True, flat.dtype)):
            slices: list[slice] = []
            for where in (segment.indices for segment in segments if segment.size and segment.exact == exact):
                follows_last = slices and slices[-1].stop == where.start
                slices.append(slice(slices.pop().start, where.stop) if follows_last else where)
            if slices:
                yield self._average([flat[where] for where in slices], wire)

    def _average(self, views: list[Tensor], wire: torch.dtype) -> Job:
        """Averages `views` in one all-reduce of type `wire`."""
        transport, sizes = self._transport, [len(view) for view in views]
        if len(views) == 1 and wire == views[0].dtype:
            yield transport.all_reduce(views[0].div_(transport.size))
            return
        with self._timer("encode"):
            message = views[0].new_empty(sum(sizes), dtype=wire)
            for packed, view in zip(message.split(sizes), views):
                packed.copy_(view)
            message.div_(transport.size)
        yield transport.all_reduce(message)
        with self._timer("decode"):
            for packed, view in zip(message.split(sizes), views):
                view.copy_(packed)
