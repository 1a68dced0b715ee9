"""
Defines `Exchange`, which encodes values, transfers them once and decodes them. Collectives are built from exchanges.
"""

from collections.abc import Callable, Generator, Sequence
from functools import cached_property

from torch import Tensor

from ..codecs.cast import CastCodec
from ..runtime.buffers import Request, View
from ..runtime.executor import Job, Work, Works
from ..runtime.transport import Channel
from .base import Timer
from .message import Message, Shard, bytes_per_shard


# A generator that yields one transfer. It then returns the payloads that it has received, as a matrix
# `[senders, bytes]`, and a function that gives their buffer back.
Fetch = Generator[Work, None, tuple[Tensor, Callable[[], None]]]


class Exchange:
    """
    Sends a fixed set of tiles (blocks of a flat tensor) between the ranks of `channel`, in encoded form.

    `scatter` sends each tile to the rank that owns it, `gather` sends each owner's tiles to all ranks, and `swap`
    sends every rank's tiles to all ranks. Each is a generator that encodes, starts a transfer, and yields the
    transfer for the caller to wait on. The constructor computes all sizes and offsets, so that a training step only
    has to launch kernels and collectives.

    Args:
        shards: For each rank, the tiles that the rank owns, with their codecs. For `swap`, a single list of all tiles.
        sender: Seeds this rank's stochastic rounding. Ranks whose values are averaged together need different numbers.
        is_direct: Whether the bytes travel by gloo's point-to-point sends, which take any sizes. The backend's
            collectives need equal sizes, so otherwise each shard is padded to the size of the largest.
    """

    def __init__(self, channel: Channel, shards: Sequence[Shard], sender: int, timer: Timer, is_direct: bool) -> None:
        self._channel, self._buffers = channel, channel.buffers
        self._shards, self._sender, self._timer, self._is_direct = shards, sender, timer, is_direct
        # `_whole` is the layout of all shards' bytes, and `_own` is the layout of this rank's shard alone.
        self._whole = Message(shards, bytes_per_shard(shards, evenly=not is_direct))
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
        """
        Returns a job (a generator of collectives) that reduce-scatters, in encoded form, the tiles (blocks of `flat`)
        that this exchange was built for.

        Each rank encodes all those tiles, and sends each tile to the rank that owns it. Each rank then writes the mean
        over the ranks into its own tiles of `flat`. If no tile is quantized, as under `fp16` and `bf16`, the
        backend's own reduce-scatter can do the summing. `_summed_by_backend` decides that.
        """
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
        """
        The parts into which `scatter` is split if the backend's own reduce-scatter can do the summing, and otherwise
        an empty list.

        The backend can sum if all values are sent as plain floats and the transfer does not use gloo's point-to-point
        sends. One reduce-scatter handles one dtype, so there is one pair for each dtype: an `Exchange` for the values
        of that dtype, and a description of the buffers that it needs.
        """
        codecs = dict.fromkeys(codec for shard in self._shards for codec, _ in shard)
        casts = [codec for codec in codecs if isinstance(codec, CastCodec)]
        if self._is_direct or len(casts) < len(codecs):
            return []
        parts = []
        for cast in casts:
            shards = [[entry for entry in shard if entry[0] == cast] for shard in self._shards]
            part = Exchange(self._channel, shards, self._sender, self._timer, False)
            whole, own = part._whole.bytes, part._own.bytes
            as_numbers = View(0, whole, dtype=cast.dtype), View(whole, own, dtype=cast.dtype)
            parts.append((part, Request("scatter", View(0, whole), *as_numbers, View(whole, own, rows=1))))
        return parts

    def _scatter_by_backend(self, flat: Tensor) -> Generator[Work, None, None]:
        """
        Returns a job (a generator of collectives) that reduce-scatters this exchange's values of `flat` with the
        backend's own reduce-scatter, once for each floating-point type that is sent.

        Afterwards, the values of `flat` that this rank owns hold their mean over the ranks.
        """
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
        """
        Returns a generator that encodes the tiles (blocks of `flat`) that this rank owns, starts to all-gather them,
        and yields that transfer for the caller to wait on.

        The generator then returns a pair. The first item is a matrix `[1, bytes]`, whose one row holds all ranks'
        encoded tiles end to end. The second is a function that gives the matrix's buffer back for reuse. Nothing is
        decoded: `deliver` does that.
        """
        (received, own, payloads), give_back = self._buffers.borrow(self._for_gather, flat)
        with self._timer("encode"):
            self._own.tables.encode(flat, own, self._sender)
        yield self._channel.all_gather(received, own, self._whole.sizes)
        return payloads, give_back

    def swap(self, flat: Tensor) -> Fetch:
        """
        Returns a generator that encodes all tiles (blocks of `flat`) of this exchange, starts to send the whole
        encoding to every rank, and yields that transfer for the caller to wait on.

        The generator then returns a pair: every rank's encoding as a matrix `[ranks, bytes]`, and a function that
        gives the matrix's buffer back for reuse. Nothing is decoded: `deliver` does that.
        """
        (received, own, payloads), give_back = self._buffers.borrow(self._for_swap, flat)
        with self._timer("encode"):
            self._whole.tables.encode(flat, own, self._sender)
        yield self._channel.all_gather(received, own, [self._whole.bytes] * self._channel.size)
        return payloads, give_back

    def deliver(self, fetch: Fetch, flat: Tensor) -> Job:
        """
        Returns a job (a generator of collectives) that runs the transfer `fetch`, and decodes the received bytes into
        `flat`.

        `fetch` is the generator from this exchange's `swap` or `gather`. After a `swap`, in which every rank sends all
        values, `flat` gets the mean over the ranks. After a `gather`, in which each rank sends only its own part,
        `flat` gets each part from the rank that sent it.
        """
        payloads, give_back = yield from fetch
        with self._timer("decode"):
            self._whole.tables.decode(payloads, flat)
        give_back()
