"""One exchange of encoded shards: the step that the encoded and the hierarchical collectives are made of."""

from collections.abc import Callable, Generator, Sequence
from functools import cached_property

from torch import Tensor

from ..codecs.cast import CastCodec
from ..runtime.buffers import Request, View
from ..runtime.executor import Job, Work, Works
from ..runtime.transport import Channel
from .base import Timer
from .message import Message, Shard, room_for


# A job that returns the payloads that it has received, as `[senders, bytes]`, and a function that frees their buffer.
Fetch = Generator[Work, None, tuple[Tensor, Callable[[], None]]]


class Exchange:
    """
    Moves the encodings of `shards` between the ranks of `channel`.

    The constructor works out all sizes and places, so that a step only has to launch kernels and collectives.

    Args:
        shards: One for each rank, or for `swap` only one.
        sender: Seeds this rank's stochastic rounding. Ranks that are averaged together need different numbers.
        is_direct: Whether the channel sends the tensors directly. If not, the shards are padded to one size.
    """

    def __init__(self, channel: Channel, shards: Sequence[Shard], sender: int, timer: Timer, is_direct: bool) -> None:
        self._channel, self._buffers = channel, channel.buffers
        self._shards, self._sender, self._timer, self._is_direct = shards, sender, timer, is_direct
        self._whole = Message(shards, room_for(shards, evenly=not is_direct))
        own = channel.rank % len(shards)
        self._own = Message([shards[own]], [self._whole.sizes[own]], is_one_shard=True)
        whole, shard, ranks = self._whole.bytes, self._own.bytes, channel.size
        self._for_scatter = Request(
            "scatter", View(0, whole), View(whole, ranks * shard), View(whole, ranks * shard, rows=ranks)
        )
        own_start = sum(self._whole.sizes[:own])
        self._for_gather = Request("gather", View(0, whole), View(own_start, shard), View(0, whole, rows=1))
        self._for_swap = Request(
            "gather", View(0, ranks * whole), View(channel.rank * whole, whole), View(0, ranks * whole, rows=ranks)
        )

    def scatter(self, flat: Tensor) -> Generator[Work, None, None]:
        """Reduce-scatters `flat`: each rank receives all ranks' encodings of its shard, and decodes their mean."""
        if self._summed_by_backend:
            yield from self._scatter_by_backend(flat)
            return
        (sent, received, payloads), give_back = self._buffers.borrow(self._for_scatter, flat)
        with self._timer("encode"):
            self._whole.tables.encode(flat, sent, self._sender)
        yield self._channel.all_to_all(received, sent, self._whole.sizes)
        with self._timer("decode"):
            self._own.tables.decode(payloads, flat)
        give_back()

    @cached_property
    def _summed_by_backend(self) -> "list[tuple[Exchange, Request]]":
        """If all tiles travel as floats, which the backend can sum itself, an exchange for the tiles of each type."""
        codecs = dict.fromkeys(codec for shard in self._shards for codec, _ in shard)
        casts, parts = [codec for codec in codecs if isinstance(codec, CastCodec)], []
        for cast in () if self._is_direct or len(casts) < len(codecs) else casts:
            shards = [[entry for entry in shard if entry[0] == cast] for shard in self._shards]
            part = Exchange(self._channel, shards, self._sender, self._timer, False)
            whole, own = part._whole.bytes, part._own.bytes
            as_numbers = View(0, whole, dtype=cast.dtype), View(whole, own, dtype=cast.dtype)
            parts.append((part, Request("scatter", View(0, whole), *as_numbers, View(whole, own, rows=1))))
        return parts

    def _scatter_by_backend(self, flat: Tensor) -> Generator[Work, None, None]:
        started, works = [], Works()
        for part, request in self._summed_by_backend:
            (sent, numbers, sums, payloads), give_back = self._buffers.borrow(request, flat)
            with self._timer("encode"):
                # The backend reads the padding as numbers too, and `TORCH_NCCL_NAN_CHECK` would find NaN in it.
                if part._whole.has_padding:
                    sent.zero_()
                part._whole.tables.encode(flat, sent, self._sender)
            works.append(self._channel.reduce_scatter(sums, numbers.div_(self._channel.size)))
            started.append((part._own, payloads, give_back))
        yield works
        for own, payloads, give_back in started:
            with self._timer("decode"):
                own.tables.decode(payloads, flat)
            give_back()

    def gather(self, flat: Tensor) -> Fetch:
        """Sends this rank's shard to all ranks. Returns all shards as one payload."""
        (received, own, payloads), give_back = self._buffers.borrow(self._for_gather, flat)
        with self._timer("encode"):
            self._own.tables.encode(flat, own, self._sender)
        yield self._channel.all_gather(received, own, self._whole.sizes)
        return payloads, give_back

    def swap(self, flat: Tensor) -> Fetch:
        """Sends all tiles to all ranks, and returns each rank's payload."""
        (received, own, payloads), give_back = self._buffers.borrow(self._for_swap, flat)
        with self._timer("encode"):
            self._whole.tables.encode(flat, own, self._sender)
        yield self._channel.all_gather(received, own, [self._whole.bytes] * self._channel.size)
        return payloads, give_back

    def deliver(self, fetch: Fetch, flat: Tensor) -> Job:
        """Runs this exchange's `gather` or `swap`, and writes the mean of the payloads into `flat`."""
        payloads, give_back = yield from fetch
        with self._timer("decode"):
            self._whole.tables.decode(payloads, flat)
        give_back()
