"""
Collectives that send values in any codec, directly between all ranks.

The backend cannot sum quantized bytes, and a ring that decoded and encoded at each hop would round a value once for
each rank. So an all-reduce takes these steps:

1. The tensors are cut into tiles (blocks that are encoded on their own), and each tile gets an owner, the rank that
   averages it. The tiles of one owner are that rank's shard.
2. Each rank encodes all tiles, and sends each shard to its owner, in an all-to-all.
3. Each owner decodes what it has received from all ranks, and takes the mean.
4. Each owner encodes the means of its shard, and sends them to all ranks, in an all-gather.
5. Every rank decodes all means.

A reduce-scatter is steps 2 and 3, and an all-gather is steps 4 and 5, with the owners that the caller prescribes.

At any world size, a value is rounded twice, and a rank sends less than one encoding of the tensors in each of steps 2
and 4. With exactly two ranks, an all-reduce is a *swap* instead: each rank sends its whole encoding to the other, and
both take the mean. That needs no more bytes, only one exchange, and only one rounding.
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


# About how many values one job handles, on a CPU and on other devices. Larger buckets take several jobs, which limits
# the memory for messages in flight.
_CPU_JOB, DEVICE_JOB = 2**21, 2**23


def _scatter_and_gather(out: Exchange, back: Exchange, flat: Tensor) -> Job:
    """
    Returns a job (a generator of collectives) that averages a part of `flat` over the ranks, in place, in two
    transfers. The part is the values that `out` and `back` were built for.

    `out` is the reduce-scatter that brings the values to the ranks that average them. `back` is the all-gather that
    returns the averages.
    """
    yield from out.scatter(flat)
    yield from back.deliver(back.gather(flat), flat)


class EncodedCollective(Collective):
    """
    A collective that works with any codec, because the ranks decode what they receive before they sum it.

    An all-reduce is an all-to-all of encoded values, a local average, and an all-gather of the encoded averages. Two
    ranks just send each other their whole encoding. All ranks are treated alike, whatever their machines.
    """

    # Whether two ranks send each other their whole encoding. A check turns this off, to run the code for three or more
    # ranks on only two GPUs.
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
                # gloo sends only after the receiver's request has crossed the link. Waiting one round later hides that
                # latency.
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
        """
        Divides the tensors `segments` of `flat` into batches of limited size, and returns two precomputed transfers
        (`Exchange`s) for each batch. Nothing is sent. The result is cached.

        The first exchange sends values to the ranks that own (average) them, and the second sends the owners' values
        to all ranks. For an all-reduce, the owners are chosen so that all ranks send about equally much. Otherwise the
        segments' `bounds` prescribe the owners. An all-reduce between two ranks normally has no owners, and uses only
        the first exchange, to send everything both ways.
        """
        key = (segments, flat.dtype, flat.is_cpu, is_all_reduce)
        if key not in self._plans:
            rank, size = self._transport.rank, self._transport.size
            regions = [Region(s, 0, s.size) for s in segments] if is_all_reduce else regions_by_bounds(segments)
            shards = partition(regions, self._codec, flat.dtype, 1 if is_all_reduce and self._swaps else size)
            exchange = partial(
                Exchange, self._transport, timer=self._timer, is_direct=self._transport.sends_directly(flat)
            )
            # The second argument of `exchange` seeds the rounding. Which rank owns a tile depends on the rest of the
            # bucket, and the result must not. So all owners use the same number, `size`, which no rank has.
            self._plans[key] = [
                (exchange(out, rank), exchange(for_averages(out, self._codec) if is_all_reduce else out, size))
                for out in in_batches(shards, _CPU_JOB if flat.is_cpu else DEVICE_JOB, lambda entry: entry[1].size)
            ]
        return self._plans[key]
