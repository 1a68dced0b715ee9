"""
Collectives for several nodes (machines) with several ranks each. Each node sends one encoded copy of the values over
the slow network, and not one copy for each of its ranks.

A *rail* is the ranks that have the same local rank, one on each node. With 2 nodes of 4 ranks, the rails are {0, 4},
{1, 5}, {2, 6} and {3, 7}. The values are divided among the rails, and an all-reduce has three stages:

1. Within each node, a reduce-scatter leaves each rank with the node's average of its rail's values.
2. Between the nodes, the ranks of each rail average those values in the hook's codec, as in `encoded.py`.
3. Within each node, an all-gather passes every rail's results to all ranks. The results are still encoded, so they are
   few bytes and are not rounded again.

A reduce-scatter ends halfway through stage 2, when each average has arrived on the one rank that is to keep it. An
all-gather starts there.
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
from .message import Message, bytes_per_shard
from .plan import Region, for_averages, in_batches, partition
from .rails import spread_by_bounds, spread_evenly
from .segment import Segment


# About how many values one job handles, on a CPU and on other devices. Stage 1 holds two copies of a job's values, and
# a few jobs are in flight at once.
_CPU_JOB, DEVICE_JOB = 2**19, 2**23


class _Stages(NamedTuple):
    """
    The precomputed exchanges and buffer layouts for one batch of values in a collective that works in three stages:
    within each machine, between the machines, and within each machine again.

    A rail is the ranks with the same local rank, one on each machine. Each rail carries a part of the values between
    the machines.

    Args:
        intra_node: The reduce-scatter within this machine (stage 1).
        out: The exchange along this rank's rail that sends values to the machine that averages them (stage 2).
        back: The exchange along this rank's rail that returns the averages (stage 2).
        results: The layout of the encoded results of all rails, one rail after the other.
        rail_bytes: The number of bytes that each rail takes in `results`. If the backend's all-gather is used, all
            rails are padded to the same number.
        forwarding: The buffer for the all-gather within this machine (stage 3). Its three views are the results of all
            rails, this rail's part as a vector, and the same part as a matrix `[senders, bytes]`.
    """

    intra_node: Exchange
    out: Exchange
    back: Exchange
    results: Message
    rail_bytes: list[int]
    forwarding: Request


def _by_sender(received: Tensor, senders: int, rail_bytes: list[int]) -> Tensor:
    """
    Rearranges the bytes of an all-gather into a matrix with one row for each sending machine.

    `received` is the concatenation of one matrix `[senders, rail_bytes[r]]` from each local rank `r`. The result joins
    those matrices side by side, as `[senders, sum(rail_bytes)]`.
    """
    if senders == 1:
        return received[None]
    if len(set(rail_bytes)) == 1:
        return received.view(-1, senders, rail_bytes[0]).transpose(0, 1).reshape(senders, -1)
    parts = received.split([senders * size for size in rail_bytes])
    return torch.cat([part.view(senders, size) for part, size in zip(parts, rail_bytes)], 1)


class HierarchicalCollective(Collective):
    """
    A collective that averages within each machine first, and then sends one encoded copy between the machines.

    `transport.topology.is_hierarchical` must be true: there are several machines, and each has the same number of
    ranks, which is at least two.

    Args:
        codec: Encodes what is sent between the machines.
        intra_node_codec: Encodes what is sent in the first reduce-scatter, within each machine. A tensor that must be
            sent uncompressed (`Segment.exact`), or is too small for `codec`, stays uncompressed there too.
    """

    def __init__(
        self, transport: Transport, codec: Codec, intra_node_codec: Codec, timer: Timer = nullcontext
    ) -> None:
        self._transport = transport
        self._codec = codec
        self._intra_node_codec = intra_node_codec
        self._timer = timer
        # Two nodes can send each other their whole encodings in one exchange. Stage 3 must then pass on both nodes'
        # encodings, which pays only for a codec that makes them small.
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
        """
        Returns a job (a generator of collectives) that finishes an all-reduce of `flat`, after the reduce-scatter
        within each machine.

        The job averages this rank's part of the values between the machines, and then shares all parts within the
        machine. `stages` holds the precomputed transfers and buffer layouts.
        """
        if self._swaps:
            fetch = stages.out.swap(flat)
        else:
            yield from with_deferred_wait(stages.out.scatter(flat))
            fetch = stages.back.gather(flat)
        yield from self._forward(stages, fetch, flat)

    def _forward(self, stages: _Stages, fetch: Fetch, flat: Tensor) -> Job:
        """
        Returns a job (a generator of collectives) that fetches encoded results from the other machines, shares them
        within this machine, and decodes them into `flat`.

        `fetch` is the transfer between the machines, which brings only this rank's part of the results. An all-gather
        within the machine then gives each rank all parts, still encoded. `stages` holds the precomputed buffer
        layouts.
        """
        payloads, give_back_payloads = yield from with_deferred_wait(fetch)
        intra, (senders, size) = self._transport.levels[0], payloads.shape
        (received, own, own_rows), give_back = intra.buffers.borrow(stages.forwarding, flat)
        # The rows may be padded. Slicing costs the host time, so it is skipped if they are not.
        (own_rows if own_rows.shape[1] == size else own_rows[:, :size]).copy_(payloads)
        give_back_payloads()
        yield intra.all_gather(received, own, [senders * each for each in stages.rail_bytes])
        with self._timer("decode"):
            stages.results.tables.decode(_by_sender(received, senders, stages.rail_bytes), flat)
        give_back()

    def _plan(self, flat: Tensor, segments: tuple[Segment, ...], is_all_reduce: bool = False) -> list[_Stages]:
        """
        Divides the tensors `segments` of `flat` into batches of limited size, and returns for each batch its
        precomputed transfers within and between machines. Nothing is sent. The result is cached.

        For an all-reduce, the values are spread evenly over the ranks. For a reduce-scatter or an all-gather, the
        segments' `bounds` prescribe which rank owns which values.
        """
        key = (segments, flat.dtype, flat.is_cpu, is_all_reduce)
        if key not in self._plans:
            marked = [s._replace(exact=s.exact or s.size < self._codec.smallest_tensor) for s in segments if s.size]
            codecs, job_size = (self._codec, self._intra_node_codec), _CPU_JOB if flat.is_cpu else DEVICE_JOB
            spread = spread_evenly if is_all_reduce else spread_by_bounds
            by_rail = spread(marked, codecs, self._transport.topology, job_size)
            batches = in_batches(by_rail, job_size, lambda region: region.size)
            self._plans[key] = [self._stages(batch, flat, is_all_reduce) for batch in batches]
        return self._plans[key]

    def _stages(self, by_rail: list[list[Region]], flat: Tensor, is_all_reduce: bool) -> _Stages:
        """
        Precomputes the transfers, within and between machines, and the buffer layouts for one batch of values of
        `flat`. Nothing is sent. `is_all_reduce` is false for a reduce-scatter or an all-gather.

        `by_rail[r]` lists the parts of `flat` that the ranks with local rank `r` carry between the machines. Every
        rank plans the encoding of the parts of all local ranks, because it decodes the results of all of them in the
        end.
        """
        (intra, inter), dtype, swaps = self._transport.levels, flat.dtype, is_all_reduce and self._swaps
        is_direct = intra.sends_directly(flat)
        owned = [region._replace(owner=rail) for rail, regions in enumerate(by_rail) for region in regions]
        out = [partition(regions, self._codec, dtype, 1 if swaps else inter.size) for regions in by_rail]
        back = [for_averages(shards, self._codec) for shards in out] if is_all_reduce and not swaps else out
        sizes = [bytes_per_shard(shards, evenly=not is_direct) for shards in back]
        if not is_direct:
            # The backend's all-gather needs equal sizes, so each rail's last shard is padded to match the longest
            # rail.
            longest = max(map(sum, sizes))
            sizes = [[*each[:-1], longest - sum(each[:-1])] for each in sizes]
        exchange = partial(Exchange, timer=self._timer, is_direct=is_direct)
        # Each rounding needs its own sender number as a seed. `out` uses the node's index, `back` uses the number of
        # nodes, and stage 1 uses the numbers after that, one for each rank.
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
