"""
Collectives that send encoded values.

A reduce-scatter sends each rank the encoding of its shard, and that rank decodes and averages what it receives. An
all-reduce then encodes the averages and gathers them. So a value is rounded twice, and a rank sends under twice the
encoded size, at any world size. Two ranks swap everything instead: the same bytes in one exchange, and one rounding.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

from torch import Tensor

from ..codecs.base import Codec
from ..codecs.cast import CastCodec
from ..runtime.executor import Job, with_deferred_wait
from ..runtime.transport import Transport
from .base import Collective, Timer
from .exchange import Exchange
from .plan import Region, for_averages, in_batches, partition, regions_by_bounds
from .segment import Segment


# The values in a job, which bound the memory in flight.
_CPU_JOB, DEVICE_JOB = 2**21, 2**23


def _scatter_and_gather(out: Exchange, back: Exchange, flat: Tensor) -> Job:
    yield from out.scatter(flat)
    yield from back.deliver(back.gather(flat), flat)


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

    def connect(self) -> None:
        self._transport.connect(self._transport.device, uses_all_to_all=not isinstance(self._codec, CastCodec))

    def all_reduce(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for out, back in self._plan(flat, segments, is_all_reduce=True):
            if not self._swaps:
                yield _scatter_and_gather(out, back, flat)
            elif self._transport.sends_directly(flat):
                # gloo sends once the receiver's request has crossed the link, which latency delays.
                yield out.deliver(with_deferred_wait(out.swap(flat)), flat)
            else:
                yield out.deliver(out.swap(flat), flat)

    def reduce_scatter(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for out, _ in self._plan(flat, segments):
            yield out.scatter(flat)

    def all_gather(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for _, back in self._plan(flat, segments):
            yield back.deliver(back.gather(flat), flat)

    def _plan(
        self, flat: Tensor, segments: tuple[Segment, ...], is_all_reduce: bool = False
    ) -> list[tuple[Exchange, Exchange]]:
        """For each job, the exchange to the owners and the one back. An all-reduce chooses the owners itself."""
        key = (segments, flat.dtype, flat.is_cpu, is_all_reduce)
        if key not in self._plans:
            rank, size = self._transport.rank, self._transport.size
            regions = [Region(s, 0, s.size) for s in segments] if is_all_reduce else regions_by_bounds(segments)
            shards = partition(regions, self._codec, flat.dtype, 1 if is_all_reduce and self._swaps else size)
            exchange = partial(
                Exchange, self._transport, timer=self._timer, is_direct=self._transport.sends_directly(flat)
            )
            # Which rank owns a tile depends on the other segments, so all owners encode as one extra sender.
            self._plans[key] = [
                (exchange(out, rank), exchange(for_averages(out, self._codec) if is_all_reduce else out, size))
                for out in in_batches(shards, _CPU_JOB if flat.is_cpu else DEVICE_JOB, lambda entry: entry[1].size)
            ]
        return self._plans[key]
