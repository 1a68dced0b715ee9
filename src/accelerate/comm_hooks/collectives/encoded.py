"""
Collectives that send encoded values.

A reduce-scatter sends each rank the encoding of its shard, and that rank decodes and averages what it receives. An
all-reduce then encodes the averages and gathers them. So a value is rounded twice, and a rank sends under twice the
encoded size, at any world size. Two ranks swap everything instead: the same bytes in one trip, and one rounding.
"""

from collections.abc import Iterator
from contextlib import nullcontext

from torch import Tensor

from ..codecs.base import Codec
from ..runtime.executor import Job
from ..runtime.transport import Transport
from .base import Collective, Timer
from .exchange import Exchange
from .message import Shard
from .plan import Piece, for_averages, in_batches, partition, pieces_by_bounds
from .segment import Segment


# The values in a job, which bound the memory in flight.
_CPU_JOB, DEVICE_JOB = 2**21, 2**23


def _there_and_back(out: Exchange, back: Exchange, flat: Tensor) -> Job:
    average = yield from out.scatter(flat, back)
    yield from back.deliver(back.gather(flat, average), flat)


class EncodedCollective(Collective):
    """Exchanges encoded tiles. Ranks decode what they receive before they sum it, so any codec will do."""

    # Turned off to check, on two GPUs, what three or more would run.
    pairs_swap = True

    def __init__(self, transport: Transport, codec: Codec, timer: Timer = nullcontext) -> None:
        self._transport = transport
        self._codec = codec
        self._timer = timer
        self._swaps = self.pairs_swap and transport.size == 2
        self._plans: dict[tuple, list[tuple[Exchange, Exchange]]] = {}

    def all_reduce(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for out, back in self._plan(flat, segments, averages=True):
            if self._swaps:
                yield out.deliver(out.swap(flat), flat)
            else:
                yield _there_and_back(out, back, flat)

    def reduce_scatter(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for out, _ in self._plan(flat, segments, averages=False):
            yield out.scatter(flat)

    def all_gather(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for _, back in self._plan(flat, segments, averages=False):
            yield back.deliver(back.gather(flat), flat)

    def _plan(self, flat: Tensor, segments: tuple[Segment, ...], averages: bool) -> list[tuple[Exchange, Exchange]]:
        """For each job, the trip to the owners and the trip back. Unless it `averages`, `bounds` name the owners."""
        key = (segments, flat.dtype, flat.is_cpu, averages)
        if key not in self._plans:
            pieces = [Piece(s, 0, s.size) for s in segments] if averages else pieces_by_bounds(segments)
            shards = partition(
                pieces, self._codec, flat.dtype, 1 if averages and self._swaps else self._transport.size
            )
            batches = in_batches(shards, _CPU_JOB if flat.is_cpu else DEVICE_JOB, lambda entry: entry[1].size)
            self._plans[key] = [self._trips(b, for_averages(b, self._codec) if averages else b) for b in batches]
        return self._plans[key]

    def _trips(self, out: list[Shard], back: list[Shard]) -> tuple[Exchange, Exchange]:
        transport = self._transport
        # Which rank owns a tile depends on the other segments, so all owners encode as one extra sender.
        return Exchange(transport, out, self._timer, transport.rank), Exchange(
            transport, back, self._timer, transport.size
        )
