"""
Collectives for several nodes of several ranks, in which a node sends one encoded copy and not one for each rank.

1. The ranks of a node reduce-scatter, so that each holds the node's average of its rail's share.
2. Each rail exchanges its share between the nodes, as an encoded collective does.
3. The ranks of a node pass on what they received, still encoded. That rounds nothing again, and is few bytes.
"""

from collections.abc import Generator, Iterator
from contextlib import nullcontext
from itertools import chain
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..codecs.base import Codec
from ..codecs.cast import CastCodec
from ..runtime.executor import Job, Work, Works
from ..runtime.transport import Transport
from .base import Collective, Timer
from .exchange import Exchange, Fetch
from .message import Message
from .plan import Piece, for_averages, in_batches, partition
from .rails import spread_by_bounds, spread_evenly
from .segment import Segment


# The values in a job. The first stage holds two copies of them, and a few jobs are in flight.
_CPU_JOB, DEVICE_JOB = 2**19, 2**23
_Result = TypeVar("_Result")


class _Route(NamedTuple):
    """
    The stages of one job.

    Args:
        results: What all rails bring back, one after the other.
        rail_bytes: Each rail's part of `results`.
    """

    within: Exchange
    out: Exchange
    back: Exchange
    results: Message
    rail_bytes: list[int]


def _with_deferred_wait(job: Generator[Work, None, _Result]) -> Generator[Work, None, _Result]:
    """Waits for the job's transfer one round later, when the next job's is queued. The slow link then never idles."""
    work = next(job)
    yield Works()
    yield work
    return (yield from job)


class HierarchicalCollective(Collective):
    """
    Averages within each node, and then between the nodes. The transport's topology must have two levels.

    Args:
        codec: For what travels between nodes.
        within_codec: For the first stage. It leaves exact whatever `codec` does.
    """

    def __init__(self, transport: Transport, codec: Codec, within_codec: Codec, timer: Timer = nullcontext) -> None:
        self._transport = transport
        self._within, self._between = transport.levels()
        self._codec = codec
        self._within_codec = within_codec
        self._timer = timer
        # After a swap both nodes' payloads are passed on, which pays only if they are small.
        self._swaps = self._between.size == 2 and not isinstance(codec, CastCodec)
        self._plans: dict[tuple, list[_Route]] = {}

    def all_reduce(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for route in self._plan(flat, segments, averages=True):
            if self._swaps:
                yield chain(route.within.scatter(flat), self._pass_on(route, route.out.swap(flat), flat))
            else:
                yield self._there_and_back(route, flat)

    def reduce_scatter(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for route in self._plan(flat, segments, averages=False):
            yield self._scatter(route, flat)

    def all_gather(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for route in self._plan(flat, segments, averages=False):
            yield self._pass_on(route, route.back.gather(flat), flat)

    def _there_and_back(self, route: _Route, flat: Tensor) -> Job:
        yield from route.within.scatter(flat)
        average = yield from _with_deferred_wait(route.out.scatter(flat, route.back))
        yield from self._pass_on(route, route.back.gather(flat, average), flat)

    def _scatter(self, route: _Route, flat: Tensor) -> Job:
        yield from route.within.scatter(flat)
        yield from _with_deferred_wait(route.out.scatter(flat))

    def _pass_on(self, route: _Route, fetch: Fetch, flat: Tensor) -> Job:
        """Fetches this rail's results from the other nodes, trades them for the other rails', and decodes all."""
        payloads = yield from _with_deferred_wait(fetch)
        senders = len(payloads)
        sizes = [senders * size for size in route.rail_bytes]
        received = payloads.new_empty(sum(sizes))
        yield self._within.all_gather_uneven(received, payloads.view(-1), sizes)
        with self._timer("decode"):
            by_rail = [part.view(senders, size) for part, size in zip(received.split(sizes), route.rail_bytes)]
            route.results.tables.decode(received[None] if senders == 1 else torch.cat(by_rail, 1), flat)

    def _plan(self, flat: Tensor, segments: tuple[Segment, ...], averages: bool) -> list[_Route]:
        """A route for each job. Unless it `averages`, `bounds` name the owners."""
        key = (segments, flat.dtype, flat.is_cpu, averages)
        if key not in self._plans:
            marked = [s._replace(exact=s.exact or s.size < self._codec.smallest_tensor) for s in segments]
            codecs, job = (self._codec, self._within_codec), _CPU_JOB if flat.is_cpu else DEVICE_JOB
            if averages:
                shares = spread_evenly(marked, codecs, self._within.size, job)
            else:
                shares = spread_by_bounds(marked, codecs, self._transport.topology, job)
            batches = in_batches(shares, job, lambda piece: piece.size)
            self._plans[key] = [self._route(batch, flat.dtype, averages) for batch in batches]
        return self._plans[key]

    def _route(self, shares: list[list[Piece]], dtype: torch.dtype, averages: bool) -> _Route:
        within, between, swaps = self._within, self._between, averages and self._swaps
        on_rails = [piece._replace(owner=rail) for rail, share in enumerate(shares) for piece in share]
        out = [partition(share, self._codec, dtype, 1 if swaps else between.size) for share in shares]
        back = [for_averages(shards, self._codec) for shards in out] if averages and not swaps else out
        results, each = Message(list(chain(*back))), len(back[0])
        # Senders are numbered: the nodes, then all owners as one, then the ranks.
        rank_as_sender = between.size + 1 + self._transport.rank
        return _Route(
            Exchange(within, partition(on_rails, self._within_codec, dtype, within.size), self._timer, rank_as_sender),
            Exchange(between, out[within.rank], self._timer, between.rank),
            Exchange(between, back[within.rank], self._timer, between.size),
            results,
            [sum(results.sizes[first : first + each]) for first in range(0, len(results.sizes), each)],
        )
