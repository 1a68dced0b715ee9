"""
Hierarchical collectives, for several nodes of several ranks. A node sends one encoded copy, not one for each rank.

A rail is the ranks that have the same local index, one on each node. Each rail carries some of the values.

1. Intra-node: a reduce-scatter leaves each rank with the node's average of the values that its rail carries.
2. Inter-node: the ranks of each rail exchange those, as in `EncodedCollective`.
3. Intra-node: an all-gather forwards the results, still encoded. That rounds nothing again, and is few bytes.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ..codecs.base import Codec
from ..codecs.cast import CastCodec
from ..runtime.buffers import Request, View
from ..runtime.executor import Job, with_deferred_wait
from ..runtime.transport import Transport
from .base import Collective, Timer
from .exchange import Exchange, Fetch
from .message import Message, room_for
from .plan import Region, for_averages, in_batches, partition
from .rails import spread_by_bounds, spread_evenly
from .segment import Segment


# The values in a job. The first stage holds two copies of them, and a few jobs are in flight.
_CPU_JOB, DEVICE_JOB = 2**19, 2**23


class _Stages(NamedTuple):
    """
    The exchanges of one job.

    Args:
        intra_node: The first stage.
        out, back: The inter-node exchanges, to the owners and from them.
        results: The layout of what all rails bring back, one rail after the other.
        rail_bytes: How many bytes of `results` each rail takes. For the backend's all-gather, all take as many.
        forwarding: The memory of the third stage: all rails' results, and this rail's as a vector and by sender.
    """

    intra_node: Exchange
    out: Exchange
    back: Exchange
    results: Message
    rail_bytes: list[int]
    forwarding: Request


def _by_sender(received: Tensor, senders: int, rail_bytes: list[int]) -> Tensor:
    """Turns each rail's `[senders, bytes]`, end to end, into one row for each sender."""
    if senders == 1:
        return received[None]
    if len(set(rail_bytes)) == 1:
        return received.view(-1, senders, rail_bytes[0]).transpose(0, 1).reshape(senders, -1)
    parts = received.split([senders * size for size in rail_bytes])
    return torch.cat([part.view(senders, size) for part, size in zip(parts, rail_bytes)], 1)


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
        self._codec = codec
        self._intra_node_codec = intra_node_codec
        self._timer = timer
        # After a swap both nodes' payloads are forwarded, which pays only if they are small.
        self._swaps = len(transport.topology.nodes) == 2 and not isinstance(codec, CastCodec)
        self._plans: dict[tuple, list[_Stages]] = {}

    def connect(self) -> None:
        for channel, codec in zip(self._transport.levels, (self._intra_node_codec, self._codec)):
            channel.connect(self._transport.device, uses_all_to_all=not isinstance(codec, CastCodec))

    def all_reduce(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for stages in self._plan(flat, segments, is_all_reduce=True):
            yield chain(stages.intra_node.scatter(flat), self._average_nodes(stages, flat))

    def reduce_scatter(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for stages in self._plan(flat, segments):
            yield chain(stages.intra_node.scatter(flat), with_deferred_wait(stages.out.scatter(flat)))

    def all_gather(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for stages in self._plan(flat, segments):
            yield self._forward(stages, stages.back.gather(flat), flat)

    def _average_nodes(self, stages: _Stages, flat: Tensor) -> Job:
        """The second and third stages of an all-reduce."""
        if self._swaps:
            fetch = stages.out.swap(flat)
        else:
            yield from with_deferred_wait(stages.out.scatter(flat))
            fetch = stages.back.gather(flat)
        yield from self._forward(stages, fetch, flat)

    def _forward(self, stages: _Stages, fetch: Fetch, flat: Tensor) -> Job:
        """Fetches this rail's results from the other nodes, all-gathers every rail's in the node, and decodes them."""
        payloads, give_back_payloads = yield from with_deferred_wait(fetch)
        intra, (senders, size) = self._transport.levels[0], payloads.shape
        (received, own, own_rows), give_back = intra.buffers.borrow(stages.forwarding, flat)
        (own_rows if own_rows.shape[1] == size else own_rows[:, :size]).copy_(payloads)
        give_back_payloads()
        yield intra.all_gather(received, own, [senders * each for each in stages.rail_bytes])
        with self._timer("decode"):
            stages.results.tables.decode(_by_sender(received, senders, stages.rail_bytes), flat)
        give_back()

    def _plan(self, flat: Tensor, segments: tuple[Segment, ...], is_all_reduce: bool = False) -> list[_Stages]:
        """The stages of each job. An all-reduce chooses the owners itself, and the others follow `bounds`."""
        key = (segments, flat.dtype, flat.is_cpu, is_all_reduce)
        if key not in self._plans:
            marked = [s._replace(exact=s.exact or s.size < self._codec.smallest_tensor) for s in segments if s.size]
            codecs, job = (self._codec, self._intra_node_codec), _CPU_JOB if flat.is_cpu else DEVICE_JOB
            spread = spread_evenly if is_all_reduce else spread_by_bounds
            by_rail = spread(marked, codecs, self._transport.topology, job)
            batches = in_batches(by_rail, job, lambda region: region.size)
            self._plans[key] = [self._stages(batch, flat, is_all_reduce) for batch in batches]
        return self._plans[key]

    def _stages(self, by_rail: list[list[Region]], flat: Tensor, is_all_reduce: bool) -> _Stages:
        (intra, inter), dtype, swaps = self._transport.levels, flat.dtype, is_all_reduce and self._swaps
        is_direct = intra.sends_directly(flat)
        owned = [region._replace(owner=rail) for rail, regions in enumerate(by_rail) for region in regions]
        out = [partition(regions, self._codec, dtype, 1 if swaps else inter.size) for regions in by_rail]
        back = [for_averages(shards, self._codec) for shards in out] if is_all_reduce and not swaps else out
        sizes = [room_for(shards, evenly=not is_direct) for shards in back]
        if not is_direct:
            longest = max(map(sum, sizes))
            sizes = [[*each[:-1], longest - sum(each[:-1])] for each in sizes]
        exchange = partial(Exchange, timer=self._timer, is_direct=is_direct)
        # Senders are numbered: the nodes, then all owners as one, then the ranks.
        rank_as_sender = inter.size + 1 + self._transport.rank
        rail_bytes, senders = list(map(sum, sizes)), inter.size if swaps else 1
        own = View(senders * sum(rail_bytes[: intra.rank]), senders * rail_bytes[intra.rank])
        return _Stages(
            exchange(intra, partition(owned, self._intra_node_codec, dtype, intra.size), rank_as_sender),
            exchange(inter, out[intra.rank], inter.rank),
            exchange(inter, back[intra.rank], inter.size),
            Message(list(chain(*back)), list(chain(*sizes))),
            rail_bytes,
            Request("results", View(0, senders * sum(rail_bytes)), own, own._replace(rows=senders)),
        )
