"""One exchange of encoded shards: the step that the encoded and the hierarchical collectives are made of."""

from collections.abc import Generator, Sequence
from functools import cached_property

from torch import Tensor

from ..codecs.cast import CastCodec
from ..runtime.executor import Job, Work, Works
from ..runtime.transport import Channel
from .base import Timer
from .message import Message, Shard, room_for


# A job that returns the payloads that it received, `[senders, bytes]`, in a buffer that the caller must give back.
Fetch = Generator[Work, None, Tensor]


class Exchange:
    """
    Moves the encodings of `shards` between the ranks of `channel`.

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
        self._own_start = sum(self._whole.sizes[:own])

    @cached_property
    def _by_type(self) -> "list[tuple[CastCodec | None, Exchange]]":
        """If the backend can sum all tiles itself, an exchange for those of each type."""
        codecs = dict.fromkeys(codec for shard in self._shards for codec, _ in shard)
        casts = [codec for codec in codecs if isinstance(codec, CastCodec)]
        if self._is_direct or len(casts) < len(codecs):
            return []
        only = {cast: [[entry for entry in shard if entry[0] == cast] for shard in self._shards] for cast in casts}
        return [(cast, Exchange(self._channel, only[cast], self._sender, self._timer, False)) for cast in casts]

    def scatter(self, flat: Tensor) -> Generator[Work, None, None]:
        """Reduce-scatters `flat`."""
        channel, started, works = self._channel, [], Works()
        for cast, part in self._by_type or [(None, self)]:
            senders = 1 if cast else channel.size
            sent = self._buffers.take("whole", part._whole.bytes, flat)
            received = self._buffers.take("own", senders * part._own.bytes, flat)
            with self._timer("encode"):
                # The backend reads the padding as numbers too, and `TORCH_NCCL_NAN_CHECK` would find NaN in it.
                if cast and part._whole.has_padding:
                    sent.zero_()
                part._whole.tables.encode(flat, sent, self._sender)
            if cast:
                works.append(
                    channel.reduce_scatter(received.view(cast.dtype), sent.view(cast.dtype).div_(channel.size))
                )
            else:
                works.append(channel.all_to_all(received, sent, part._whole.sizes))
            started.append((part._own, sent, received.view(senders, part._own.bytes)))
        yield works
        for own, sent, received in started:
            with self._timer("decode"):
                own.tables.decode(received, flat)
            self._buffers.give_back(sent, received)

    def gather(self, flat: Tensor) -> Fetch:
        """Sends this rank's shard to all. Returns all shards as one payload."""
        received = self._buffers.take("whole", self._whole.bytes, flat)
        own = received[self._own_start : self._own_start + self._own.bytes]
        with self._timer("encode"):
            self._own.tables.encode(flat, own, self._sender)
        yield self._channel.all_gather(received, own, self._whole.sizes)
        return received[None]

    def swap(self, flat: Tensor) -> Fetch:
        """Sends everything to all, and returns each rank's payload."""
        ranks, size = self._channel.size, self._whole.bytes
        received = self._buffers.take("whole", ranks * size, flat)
        own = (payloads := received.view(ranks, size))[self._channel.rank]
        with self._timer("encode"):
            self._whole.tables.encode(flat, own, self._sender)
        yield self._channel.all_gather(received, own, [size] * ranks)
        return payloads

    def deliver(self, fetch: Fetch, flat: Tensor) -> Job:
        """Runs this exchange's `gather` or `swap`, and writes the mean of its payloads into `flat`."""
        payloads = yield from fetch
        with self._timer("decode"):
            self._whole.tables.decode(payloads, flat)
        self._buffers.give_back(payloads)
