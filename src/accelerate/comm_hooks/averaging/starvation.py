"""
Finds the tensors in which a quantizer gives some values no useful gradient, step after step.

The INT codecs scale a matrix by rows and by columns. A value that is tiny beside both its row and its column still
rounds to zero nearly always, or drowns in the noise of its neighbours. Adam would have moved that weight as fast as
any other, so the weight is *starved*. In one step, a starved value looks like an ordinary one that happened to be
small, and several percent of all values are. So the same places of each tensor are watched over several steps:

1. In a sampled step, the ranks agree on the size of the largest gradient that any of them has at each place.
2. A place is starved in that step if the average that arrives is zero, or is several times that size.
3. Each place has a streak, which is the number of samples in a row that found it starved.
4. A tensor moves to 16 bits if too many of its places have a streak. The longer the streaks, the fewer are needed.
"""

import random
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..codecs.transfer import to_device
from ..collectives.segment import Segment
from ..runtime.clock import HostCopy
from ..runtime.executor import Job, Work
from ..runtime.transport import Peers, Transport
from .codec_policy import CodecPolicy


# The places that are watched in each tensor. Each costs one byte in a sampled step.
_PLACES = 256
# The INT codecs send smaller tensors exactly.
_SMALLEST_TENSOR = 1024
# The share of a tensor's places that may have a streak of at least 1, 2, 3 and 4. In healthy tensors of GPTs and a
# convolutional network, the largest shares were 15%, 3%, 1.2% and 0.6%.
_MOST_STARVED = (0.6, 0.25, 0.06, 0.04)
# A share is taken of at least this many places, which keeps chance out of it if few places get any gradient.
_FEWEST_PLACES = 160
# An average is mostly noise if its exponent exceeds that of every rank's gradient by this much.
_DROWNED_EXPONENT = 2
_NOT_FINITE, _NEVER_JUDGED, _FRACTION_BITS = 255, -1, 28


def _exponents(values: Tensor) -> Tensor:
    """The biased exponent of each value as a float32. It is 0 for zero, and 255 for a value that is not finite."""
    return (values.float().view(torch.int32) >> 23).bitwise_and_(255)


def _describe(segment: Segment, rank: int) -> tuple[int, ...]:
    """The numbers from which `PlaceSample` works out where a segment's places lie, and which of them `rank` judges."""
    shard = segment.bounds[1] if segment.pitch else segment.size
    gap = segment.pitch - shard if segment.pitch else 0
    # Every rank gets the same result for a tensor that is not sharded, so the first rank judges it for all.
    first, end = segment.bounds[rank : rank + 2] if segment.bounds else (0, segment.size if rank == 0 else 0)
    return segment.key, segment.offset, segment.size, shard, gap, first, end


class PlaceSample:
    """
    The watched places of some segments of one flat tensor, in one step. Construct it before the tensor is averaged.

    Args:
        rows: For each segment, its row in the tables of the `StarvationWatch`.
        fractions: Where the places lie in any tensor, as fixed-point fractions of the tensor's size.
    """

    def __init__(
        self, transport: Transport, flat: Tensor, segments: Sequence[Segment], rows: list[int], fractions: Tensor
    ) -> None:
        table = [(row, *_describe(segment, transport.rank)) for row, segment in zip(rows, segments)]
        columns = to_device(torch.tensor(table, device="cpu"), flat.device).T
        self.rows, self.keys = columns[:2]
        offset, size, shard, gap, first, end = columns[2:, :, None]
        places = fractions.to(flat.device) * size >> _FRACTION_BITS
        self._transport, self._flat, self._indices = transport, flat, offset + places + places // shard * gap
        self._is_own = (first <= places) & (places < end)
        self.largest = _exponents(flat[self._indices]).to(torch.uint8)

    def agree(self) -> Work:
        """Starts to make `largest` the largest exponent that any rank's gradient has at each place."""
        return self._transport.all_reduce(self.largest, dist.ReduceOp.MAX)

    def verdicts(self) -> tuple[Tensor, Tensor]:
        """Which places this rank can judge, and which are starved. The flat tensor must hold the average by now."""
        average, largest = _exponents(self._flat[self._indices]), self.largest.int()
        is_judged = self._is_own & (largest > 0) & (torch.maximum(average, largest) < _NOT_FINITE)
        return is_judged, (average == 0) | (average >= largest + _DROWNED_EXPONENT)


class StarvationWatch:
    """
    Keeps the streaks of one model's places, and moves tensors to 16 bits through `policy`.

    The ranks sum their counts in the sync after a sampled one, and read the sums in the sync after that. So no step
    waits for its own work on a GPU, and all ranks move a tensor in the same sync.
    """

    def __init__(self, policy: CodecPolicy, transport: Peers, device: torch.device) -> None:
        self._policy, self._transport, self._device = policy, transport, device
        # One place lies at random in each of equal parts of a tensor. A regular pattern could follow a column.
        part, draw = 2**_FRACTION_BITS // _PLACES, random.Random(0).randrange
        fractions = torch.tensor([index * part + draw(part) for index in range(_PLACES)], device="cpu")
        self._fractions = to_device(fractions, device)
        # Local steps send a tensor in pieces, so a row belongs to a key and to the number of its piece in a sync.
        self._rows: dict[tuple[int, int], int] = {}
        self._pieces = Counter[int]()
        self._streaks = torch.zeros(0, _PLACES, dtype=torch.int8, device=device)
        self._last_largest = torch.zeros(0, _PLACES, dtype=torch.uint8, device=device)
        # By key: the places that have been judged, and those with a streak of at least 1, 2, 3 and 4.
        self._counts = torch.zeros(1 + len(_MOST_STARVED), len(policy.names), dtype=torch.float32, device=device)
        self._was_sampled = False
        self._shared: HostCopy | None = None

    def begin(self, is_sampled: bool) -> Iterator[Job]:
        """The jobs for the start of every sync. The policy may have changed once the first is asked for."""
        if self._shared is not None:
            self._move_tensors(self._shared.get())
            self._shared = None
        self._pieces.clear()
        has_counts, self._was_sampled = self._was_sampled, is_sampled
        if has_counts:
            yield self._share_counts()

    def _share_counts(self) -> Job:
        shared = self._counts.clone()
        self._counts.zero_()
        yield self._transport.all_reduce(shared)
        self._shared = HostCopy(shared)

    def _move_tensors(self, counts: Tensor) -> None:
        limits = torch.tensor(_MOST_STARVED, device="cpu")[:, None] * counts[0].clamp(min=_FEWEST_PLACES)
        self._policy.add_starved(set((counts[1:] > limits).any(0).nonzero().flatten().tolist()))

    def sample(self, transport: Transport, flat: Tensor, segments: Sequence[Segment]) -> PlaceSample | None:
        """Samples those of `segments` that a quantizer will round, if there are any. Call `judge` with the result."""
        watched, rows = [], []
        for segment in segments:
            is_matrix = segment.size >= _SMALLEST_TENSOR and max(segment.shape) < segment.size
            if is_matrix and not segment.exact and segment.key not in self._policy.starved:
                watched.append(segment)
                rows.append(self._rows.setdefault((segment.key, self._pieces[segment.key]), len(self._rows)))
                self._pieces[segment.key] += 1
        return PlaceSample(transport, flat, watched, rows, self._fractions) if watched else None

    def judge(self, sample: PlaceSample) -> None:
        """Updates the streaks and the counts, once the sampled tensor holds its average."""
        if missing := len(self._rows) - len(self._streaks):
            self._streaks = torch.nn.functional.pad(self._streaks, (0, 0, 0, missing), value=_NEVER_JUDGED)
            self._last_largest = torch.nn.functional.pad(self._last_largest, (0, 0, 0, missing))
        parts = (sample.rows, sample.keys, sample.largest, *sample.verdicts())
        rows, keys, largest, is_judged, is_starved = (each.to(self._device) for each in parts)
        before = self._streaks[rows]
        # The same gradient always rounds the same way, as in the replay of `comm-bench`. A place that is zero by
        # chance then stays zero, so a tensor's streaks grow past 2 only if its gradient has changed.
        may_grow = (largest != self._last_largest[rows]).any(1, keepdim=True) | (before < 2)
        longer = (before.clamp(min=0) + may_grow).clamp_(max=len(_MOST_STARVED))
        self._streaks[rows] = streaks = torch.where(is_judged, longer * is_starved, before)
        self._last_largest[rows] = largest
        lengths = torch.arange(len(self._counts), device=self._device)[:, None, None]
        self._counts.index_add_(1, keys, (streaks >= lengths).sum(2, dtype=torch.float32))
