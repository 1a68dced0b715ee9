"""One exchange of encoded shards: the step that the encoded and the hierarchical collectives are made of."""

from collections.abc import Generator, Sequence

from torch import Tensor

from ..runtime.executor import Job, Work
from ..runtime.transport import Subgroup
from .base import Timer
from .message import Message, Shard


# A job that returns the payloads that it received, `[senders, bytes]`.
Fetch = Generator[Work, None, Tensor]


class Exchange:
    """
    Moves the encodings of `shards` between the ranks of `subgroup`.

    Args:
        shards: One for each rank, or for `swap` only one.
        sender: Seeds this rank's stochastic rounding. Ranks that are averaged together need different numbers.
    """

    def __init__(self, subgroup: Subgroup, shards: Sequence[Shard], sender: int, timer: Timer) -> None:
        self._subgroup = subgroup
        self._timer = timer
        self._sender = sender
        self._whole = Message(shards)
        self._own = Message([shards[subgroup.rank % len(shards)]])

    def scatter(self, flat: Tensor, back: "Exchange | None" = None) -> Generator[Work, None, Tensor | None]:
        """Reduce-scatters `flat`. If one kernel can also encode this rank's average for `back`, returns that."""
        sent, received = self._whole.empty(1, flat.device)[0], self._own.empty(self._subgroup.size, flat.device)
        with self._timer("encode"):
            self._whole.tables.encode(flat, sent, self._sender)
        yield self._subgroup.all_to_all(received, sent, self._whole.sizes)
        with self._timer("decode"):
            if back is None or not self._own.tables.fuses(flat):
                self._own.tables.decode(received, flat)
                return None
            average = back._own.empty(1, flat.device)[0]
            self._own.tables.recode(received, flat, back._own.tables, average, back._sender)
            return average

    def gather(self, flat: Tensor, sent: Tensor | None = None) -> Fetch:
        """Sends this rank's shard to all, encoded as `sent` if that is given. Returns all shards as one payload."""
        received = self._whole.empty(1, flat.device)
        if sent is None:
            sent = self._own.empty(1, flat.device)[0]
            with self._timer("encode"):
                self._own.tables.encode(flat, sent, self._sender)
        yield self._subgroup.all_gather_uneven(received[0], sent, self._whole.sizes)
        return received

    def swap(self, flat: Tensor) -> Fetch:
        """Sends everything to all, and returns each rank's payload."""
        received = self._whole.empty(self._subgroup.size, flat.device)
        own = received[self._subgroup.rank]
        with self._timer("encode"):
            self._whole.tables.encode(flat, own, self._sender)
        yield self._subgroup.all_gather(received, own)
        return received

    def deliver(self, fetch: Fetch, flat: Tensor) -> Job:
        """Runs this exchange's `gather` or `swap`, and writes the mean of its payloads into `flat`."""
        payloads = yield from fetch
        with self._timer("decode"):
            self._whole.tables.decode(payloads, flat)
