"""
Collectives that send encoded values.

A reduce-scatter sends each rank the encoding of its shard, and that rank decodes and averages what it receives. An
all-reduce then encodes the averages and gathers them. So a value is rounded twice, and a rank sends under twice the
encoded size, at any world size. Two ranks swap everything instead: the same bytes in one trip, and one rounding.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ..codecs.base import Codec
from ..executor import Job
from ..link import Link
from .message import Message, Shard
from .overflow import share_overflows
from .plan import deal_by_bounds, deal_evenly, in_batches
from .segment import Segment


# The values in a job, which bound the memory in flight.
_CPU_JOB, _DEVICE_JOB = 2**21, 2**23


class _Trip(NamedTuple):
    """What one collective moves: every rank's shard, and this rank's alone."""

    whole: Message
    own: Message


class EncodedCollective:
    """
    Each method yields jobs, which work on `flat` in place. Every rank must run them in the same order.

    Args:
        reply_codec: For the averages that an all-reduce gathers. It is `codec` unless given.
        timing: Called with "encode" or "decode", it gives a context to do that in.
    """

    # Turned off to check, on two GPUs, what three or more would run.
    pairs_swap = True

    def __init__(
        self,
        link: Link,
        codec: Codec,
        reply_codec: Codec | None = None,
        timing: Callable[[str], AbstractContextManager] = nullcontext,
    ) -> None:
        self._link = link
        self._codec = codec
        self._reply_codec = reply_codec or codec
        self._timing = timing
        self._swaps = self.pairs_swap and link.size == 2
        self._plans: dict[tuple, list[tuple[_Trip, _Trip]]] = {}
        self._offsets: dict[tuple, Tensor] = {}

    def all_reduce(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        """Replaces the segments with their average, which has the same bits on every rank."""
        for out, back in self._plan(flat, segments, deal_evenly, 1 if self._swaps else self._link.size):
            yield self._swap(flat, out.whole) if self._swaps else self._scatter_and_gather(flat, out, back)

    def reduce_scatter(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        """
        Replaces this rank's shard of each segment with its average, and the other shards with zeros. A segment that
        overflows in any shard holds a NaN on every rank.
        """
        plan = self._plan(flat, segments, deal_by_bounds, self._link.size)
        for out, _ in plan[:-1]:
            yield self._scatter(flat, out)
        if plan:
            yield self._scatter_last(flat, plan[-1][0], segments)

    def _plan(
        self, flat: Tensor, segments: tuple[Segment, ...], deal: Callable[..., list[Shard]], owners: int
    ) -> list[tuple[_Trip, _Trip]]:
        """For each job, the trip to the owners and the trip back."""
        key = (segments, flat.dtype, flat.is_cpu, deal)
        if key not in self._plans:
            shards = deal(segments, self._codec, flat.dtype, owners)
            batches = in_batches(shards, _CPU_JOB if flat.is_cpu else _DEVICE_JOB)
            self._plans[key] = [(self._trip(b, self._codec), self._trip(b, self._reply_codec)) for b in batches]
        return self._plans[key]

    def _trip(self, shards: list[Shard], lossy: Codec) -> _Trip:
        shards = [[(lossy if codec is self._codec else codec, tile) for codec, tile in shard] for shard in shards]
        return _Trip(Message(shards), Message([shards[self._link.rank % len(shards)]]))

    def _swap(self, flat: Tensor, message: Message) -> Job:
        rank = self._link.rank
        both = message.empty(2, flat.device)
        with self._timing("encode"):
            message.encode(flat, both[rank], rank)
        yield self._link.all_gather(both, both[rank])
        with self._timing("decode"):
            message.decode(both, flat)

    def _scatter(self, flat: Tensor, trip: _Trip) -> Job:
        sent, received = trip.whole.empty(1, flat.device)[0], trip.own.empty(self._link.size, flat.device)
        with self._timing("encode"):
            trip.whole.encode(flat, sent, self._link.rank)
        yield self._link.all_to_all(received, sent, trip.whole.sizes)
        with self._timing("decode"):
            trip.own.decode(received, flat)

    def _scatter_last(self, flat: Tensor, trip: _Trip, segments: tuple[Segment, ...]) -> Job:
        yield from self._scatter(flat, trip)
        key = (segments, flat.device)
        if key not in self._offsets:
            self._offsets[key] = torch.tensor([segment.offset for segment in segments], device=flat.device)
        yield from share_overflows(self._link, flat, segments, self._offsets[key])

    def _scatter_and_gather(self, flat: Tensor, out: _Trip, back: _Trip) -> Job:
        yield from self._scatter(flat, out)
        sent, received = back.own.empty(1, flat.device)[0], back.whole.empty(1, flat.device)
        with self._timing("encode"):
            # Which rank owns a tile depends on the other segments, so all owners encode as one extra sender.
            back.own.encode(flat, sent, self._link.size)
        yield self._link.all_gather_uneven(received[0], sent, back.whole.sizes)
        with self._timing("decode"):
            back.whole.decode(received, flat)
