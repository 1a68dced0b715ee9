"""Makes an overflow in one rank's shard visible on every rank, so that all gradient scalers skip the step."""

from collections.abc import Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from ..codecs.transfer import to_device
from ..runtime.batched import zero_each, zero_if_finite
from ..runtime.executor import Job
from ..runtime.transport import Transport
from .base import Collective
from .segment import Segment


def place_of_flag(bounds: Sequence[int], rank: int) -> int:
    """The first or last value: outside `rank`'s shard, which a script may yet mend by clamping."""
    return 0 if bounds[rank] else bounds[-1] - 1


class OverflowSharing:
    """Ends a reduce-scatter: zeroes other ranks' shards, and flags there a segment that holds inf or NaN in one."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._offsets: dict[tuple, Tensor] = {}

    def reduce_scatter(self, collective: Collective, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        """The collective's jobs, with this added to the last. None of them may take more steps than that one."""
        jobs = list(collective.reduce_scatter(flat, segments))
        yield from jobs[:-1]
        if jobs:
            yield chain(jobs[-1], self._share(flat, tuple(segment for segment in segments if segment.size)))

    def _share(self, flat: Tensor, segments: tuple[Segment, ...]) -> Job:
        key = (segments, flat.device)
        if key not in self._offsets:
            places = [segment.offset + place_of_flag(segment.bounds, self._transport.rank) for segment in segments]
            self._offsets[key] = to_device(torch.tensor(places, device="cpu"), flat.device)
        before, own, after = zip(*(segment.split(flat, self._transport.rank) for segment in segments))
        zero_each(before + after)
        flags = zero_if_finite(own)
        # One trip, where an all-reduce would queue behind the next bucket twice.
        from_all = flags.new_empty(self._transport.size, len(segments))
        yield self._transport.all_gather(from_all, flags)
        flat.index_add_(0, self._offsets[key], from_all.sum(0).to(flat.dtype))
