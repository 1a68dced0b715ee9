"""
Collectives that send encoded values.

A reduce-scatter sends each rank the encoding of its shard, and that rank decodes and averages what it receives. An
all-reduce then encodes the averages and gathers them. So a value is rounded twice, and a rank sends under twice the
encoded size, at any world size. Two ranks swap everything instead: the same bytes in one trip, and one rounding.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ..codecs.base import Codec
from ..runtime.executor import Job
from ..runtime.transport import Transport
from .base import Collective, Timer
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


class EncodedCollective(Collective):
    """Exchanges encoded tiles. Ranks decode what they receive before they sum it, so any codec will do."""

    # Turned off to check, on two GPUs, what three or more would run.
    pairs_swap = True

    def __init__(self, transport: Transport, codec: Codec, timer: Timer = nullcontext) -> None:
        self._transport = transport
        self._codec = codec
        self._timer = timer
        self._swaps = self.pairs_swap and transport.size == 2
        self._plans: dict[tuple, list[tuple[_Trip, _Trip]]] = {}
        self._offsets: dict[tuple, Tensor] = {}

    def all_reduce(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for out, back in self._plan(flat, segments, deal_evenly, 1 if self._swaps else self._transport.size):
            yield self._swap(flat, out.whole) if self._swaps else self._scatter_and_gather(flat, out, back)

    def reduce_scatter(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        segments = tuple(segment for segment in segments if segment.size)
        plan = self._plan(flat, segments, deal_by_bounds, self._transport.size)
        for out, _ in plan[:-1]:
            yield self._scatter(flat, out)
        if plan:
            yield self._scatter_last(flat, plan[-1][0], segments)

    def all_gather(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for trip, _ in self._plan(flat, segments, deal_by_bounds, self._transport.size):
            yield self._gather(flat, trip)

    def _plan(
        self, flat: Tensor, segments: tuple[Segment, ...], deal: Callable, owners: int
    ) -> list[tuple[_Trip, _Trip]]:
        """For each job, the trip to the owners and the trip back."""
        key = (segments, flat.dtype, flat.is_cpu, deal)
        if key not in self._plans:
            shards = deal([segment for segment in segments if segment.size], self._codec, flat.dtype, owners)
            batches = in_batches(shards, _CPU_JOB if flat.is_cpu else _DEVICE_JOB)
            self._plans[key] = [
                (self._trip(b, self._codec), self._trip(b, self._codec.for_averages())) for b in batches
            ]
        return self._plans[key]

    def _trip(self, shards: list[Shard], lossy: Codec) -> _Trip:
        """The messages of `shards`, with `lossy` in place of this collective's codec."""
        shards = [[(lossy if codec is self._codec else codec, tile) for codec, tile in shard] for shard in shards]
        return _Trip(Message(shards), Message([shards[self._transport.rank % len(shards)]]))

    def _swap(self, flat: Tensor, message: Message) -> Job:
        rank = self._transport.rank
        both = message.empty(2, flat.device)
        with self._timer("encode"):
            message.encode(flat, both[rank], rank)
        yield self._transport.all_gather(both, both[rank])
        with self._timer("decode"):
            message.decode(both, flat)

    def _scatter(self, flat: Tensor, trip: _Trip) -> Job:
        sent, received = trip.whole.empty(1, flat.device)[0], trip.own.empty(self._transport.size, flat.device)
        with self._timer("encode"):
            trip.whole.encode(flat, sent, self._transport.rank)
        yield self._transport.all_to_all(received, sent, trip.whole.sizes)
        with self._timer("decode"):
            trip.own.decode(received, flat)

    def _scatter_last(self, flat: Tensor, trip: _Trip, segments: tuple[Segment, ...]) -> Job:
        """The last job of a reduce-scatter, which also tells all ranks of any overflow."""
        yield from self._scatter(flat, trip)
        key = (segments, flat.device)
        if key not in self._offsets:
            self._offsets[key] = torch.tensor([segment.offset for segment in segments], device=flat.device)
        yield from share_overflows(self._transport, flat, segments, self._offsets[key])

    def _scatter_and_gather(self, flat: Tensor, out: _Trip, back: _Trip) -> Job:
        yield from self._scatter(flat, out)
        yield from self._gather(flat, back)

    def _gather(self, flat: Tensor, trip: _Trip) -> Job:
        sent, received = trip.own.empty(1, flat.device)[0], trip.whole.empty(1, flat.device)
        with self._timer("encode"):
            # Which rank owns a tile depends on the other segments, so all owners encode as one extra sender.
            trip.own.encode(flat, sent, self._transport.size)
        yield self._transport.all_gather_uneven(received[0], sent, trip.whole.sizes)
        with self._timer("decode"):
            trip.whole.decode(received, flat)
