"""
Hierarchical collectives, for several nodes of several ranks. A node sends one encoded copy, not one for each rank.

A rail is the ranks that have the same local index, one on each node. Each rail carries some of the values.

1. Intra-node: a reduce-scatter leaves each rank with the node's average of the values that its rail carries.
2. Inter-node: the ranks of each rail exchange those, as in `EncodedCollective`.
3. Intra-node: an all-gather forwards the results, still encoded. That rounds nothing again, and is few bytes.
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
from .plan import Region, for_averages, in_batches, partition
from .rails import spread_by_bounds, spread_evenly
from .segment import Segment


# The values in a job. The first stage holds two copies of them, and a few jobs are in flight.
_CPU_JOB, DEVICE_JOB = 2**19, 2**23
_Result = TypeVar("_Result")


class _Stages(NamedTuple):
    """
    The exchanges of one job.

    Args:
        intra_node: The first stage.
        out, back: The inter-node exchanges, to the owners and from them.
        results: The layout of what all rails bring back, one rail after the other.
        rail_bytes: How many bytes of `results` each rail brings.
    """

    intra_node: Exchange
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
    Averages within each node, and then between the nodes. The transport's topology must be hierarchical.

    Args:
        codec: For the inter-node exchanges.
        intra_node_codec: For the first stage. It leaves uncompressed whatever `codec` does.
    """

    def __init__(
        self, transport: Transport, codec: Codec, intra_node_codec: Codec, timer: Timer = nullcontext
    ) -> None:
        self._transport = transport
        self._intra_node, self._inter_node = transport.subgroups()
        self._codec = codec
        self._intra_node_codec = intra_node_codec
        self._timer = timer
        # After a swap both nodes' payloads are forwarded, which pays only if they are small.
        self._swaps = self._inter_node.size == 2 and not isinstance(codec, CastCodec)
        self._plans: dict[tuple, list[_Stages]] = {}

    def all_reduce(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for stages in self._plan(flat, segments, is_all_reduce=True):
            yield chain(stages.intra_node.scatter(flat), self._average_nodes(stages, flat))

    def reduce_scatter(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for stages in self._plan(flat, segments):
            yield chain(stages.intra_node.scatter(flat), _with_deferred_wait(stages.out.scatter(flat)))

    def all_gather(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for stages in self._plan(flat, segments):
            yield self._forward(stages, stages.back.gather(flat), flat)

    def _average_nodes(self, stages: _Stages, flat: Tensor) -> Job:
        """The second and third stages of an all-reduce."""
        if self._swaps:
            fetch = stages.out.swap(flat)
        else:
            average = yield from _with_deferred_wait(stages.out.scatter(flat, stages.back))
            fetch = stages.back.gather(flat, average)
        yield from self._forward(stages, fetch, flat)

    def _forward(self, stages: _Stages, fetch: Fetch, flat: Tensor) -> Job:
        """Fetches this rail's results from the other nodes, all-gathers every rail's in the node, and decodes them."""
        payloads = yield from _with_deferred_wait(fetch)
        senders = len(payloads)
        sizes = [senders * size for size in stages.rail_bytes]
        received = payloads.new_empty(sum(sizes))
        yield self._intra_node.all_gather_uneven(received, payloads.view(-1), sizes)
        with self._timer("decode"):
            by_rail = [each.view(senders, size) for each, size in zip(received.split(sizes), stages.rail_bytes)]
            stages.results.tables.decode(received[None] if senders == 1 else torch.cat(by_rail, 1), flat)

    def _plan(self, flat: Tensor, segments: tuple[Segment, ...], is_all_reduce: bool = False) -> list[_Stages]:
        """The stages of each job. An all-reduce chooses the owners itself, and the others follow `bounds`."""
        key = (segments, flat.dtype, flat.is_cpu, is_all_reduce)
        if key not in self._plans:
            marked = [s._replace(exact=s.exact or s.size < self._codec.smallest_tensor) for s in segments if s.size]
            codecs, job = (self._codec, self._intra_node_codec), _CPU_JOB if flat.is_cpu else DEVICE_JOB
            spread = spread_evenly if is_all_reduce else spread_by_bounds
            by_rail = spread(marked, codecs, self._transport.topology, job)
            batches = in_batches(by_rail, job, lambda region: region.size)
            self._plans[key] = [self._stages(batch, flat.dtype, is_all_reduce) for batch in batches]
        return self._plans[key]

    def _stages(self, by_rail: list[list[Region]], dtype: torch.dtype, is_all_reduce: bool) -> _Stages:
        intra, inter, swaps = self._intra_node, self._inter_node, is_all_reduce and self._swaps
        owned = [region._replace(owner=rail) for rail, regions in enumerate(by_rail) for region in regions]
        out = [partition(regions, self._codec, dtype, 1 if swaps else inter.size) for regions in by_rail]
        back = [for_averages(shards, self._codec) for shards in out] if is_all_reduce and not swaps else out
        results, each = Message(list(chain(*back))), len(back[0])
        # Senders are numbered: the nodes, then all owners as one, then the ranks.
        rank_as_sender = inter.size + 1 + self._transport.rank
        return _Stages(
            Exchange(intra, partition(owned, self._intra_node_codec, dtype, intra.size), rank_as_sender, self._timer),
            Exchange(inter, out[intra.rank], inter.rank, self._timer),
            Exchange(inter, back[intra.rank], inter.size, self._timer),
            results,
            [sum(results.sizes[first : first + each]) for first in range(0, len(results.sizes), each)],
        )
