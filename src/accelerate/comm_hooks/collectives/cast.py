"""All-reduce by the backend itself, in the values' own type or in 16 bits."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..codecs.cast import CastCodec
from ..runtime.buffers import ALIGNMENT
from ..runtime.executor import Job
from ..runtime.transport import Transport
from .base import Collective, Timer
from .segment import Segment


class CastCollective(Collective):
    """
    Averages with the backend's own all-reduce.

    Args:
        for_shards: Runs its reduce-scatters and all-gathers.
    """

    def __init__(self, transport: Transport, codec: CastCodec, timer: Timer, for_shards: Collective) -> None:
        self._transport, self._codec, self._timer, self._for_shards = transport, codec, timer, for_shards

    def all_reduce(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for exact, wire in ((False, self._codec.for_vectors(flat.dtype).dtype), (True, flat.dtype)):
            slices: list[slice] = []
            for where in (segment.indices for segment in segments if segment.size and segment.exact == exact):
                follows_last = slices and slices[-1].stop == where.start
                slices.append(slice(slices.pop().start, where.stop) if follows_last else where)
            if slices:
                yield self._average([flat[where] for where in slices], wire)

    def reduce_scatter(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        return self._for_shards.reduce_scatter(flat, segments)

    def all_gather(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        return self._for_shards.all_gather(flat, segments)

    def _average(self, views: list[Tensor], wire: torch.dtype) -> Job:
        """Averages `views` in one all-reduce of type `wire`."""
        transport, sizes, first = self._transport, [len(view) for view in views], views[0]
        is_aligned = first.data_ptr() % ALIGNMENT == 0 or transport.sends_directly(first)
        if len(views) == 1 and wire == first.dtype and is_aligned:
            yield transport.all_reduce(first.div_(transport.size))
            return
        with self._timer("encode"):
            message = transport.buffers.take("cast", sum(sizes) * wire.itemsize, first).view(wire)
            for packed, view in zip(message.split(sizes), views):
                packed.copy_(view)
            message.div_(transport.size)
        yield transport.all_reduce(message)
        with self._timer("decode"):
            for packed, view in zip(message.split(sizes), views):
                view.copy_(packed)
        transport.buffers.give_back(message)
