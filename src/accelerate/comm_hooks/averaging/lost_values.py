"""
Finds the tensors in which a quantizer loses small values step after step, and has those tensors sent in 16 bits.

The INT codecs scale a matrix by rows and by columns. A value that is tiny beside both its row and its column still
rounds to zero nearly always, or is swamped by the rounding noise of its neighbours. Such a value is *lost*. Adam would
have moved that weight as fast as any other, but now the weight does not learn.

In a single step, several percent of a healthy tensor's values look lost too, because they happen to be small. So the
same 256 *places* (positions) of each tensor are watched over several sampled steps:

1. In a sampled step, the ranks agree on the largest magnitude that any rank's gradient has at each place.
2. A place is lost in that step if the average that arrives is zero, or is several times that magnitude.
3. Each place has a *streak*, which is the number of samples in a row in which the place was lost.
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


# The number of places that are watched in each tensor. Each place costs one byte of traffic in a sampled step.
_PLACES = 256
# The INT codecs send smaller tensors exactly.
_SMALLEST_TENSOR = 1024
# The largest shares of a tensor's places that may have a streak of at least 1, 2, 3 and 4 before the tensor is moved.
# In healthy tensors of GPTs and a convolutional network, the largest shares were 15%, 3%, 1.2% and 0.6%.
_MAX_LOST_SHARES = (0.6, 0.25, 0.06, 0.04)
# A share is computed as if at least this many places had been judged. Otherwise, in a tensor whose gradient is mostly
# zero, a few places that are lost by chance would move the tensor.
_FEWEST_PLACES = 160
# An average is mostly noise if its binary exponent exceeds that of every rank's gradient by at least this much.
_DROWNED_EXPONENT = 2
# The float32 exponent of inf and NaN.
_NOT_FINITE = 255
# The streak of a place that no sample has been able to judge yet.
_NEVER_JUDGED = -1
# A place is stored as a fraction of its tensor's size, in fixed point with this many bits.
_FRACTION_BITS = 28


def _exponents(values: Tensor) -> Tensor:
    """
    Returns the 8-bit exponent field of each value as a float32. The field is 0 for zero, and 255 for inf and NaN.
    """
    return (values.float().view(torch.int32) >> 23).bitwise_and_(255)


def _describe(segment: Segment, rank: int) -> tuple[int, ...]:
    """
    Returns `(key, offset, size, shard, gap, first, end)`, the integers that locate the values of one tensor,
    `segment`, within a flat tensor.

    `key` identifies the tensor, which has `size` values and starts at `offset`. The tensor lies in pieces of `shard`
    values, with `gap` other values after each piece. Outside FSDP2 there is only one piece. `first:end` are the
    tensor's values that the process `rank` checks for quantization loss: its own slice of a reduce-scattered tensor,
    and otherwise all values on rank 0 and none on other ranks.
    """
    shard = segment.bounds[1] if segment.pitch else segment.size
    gap = segment.pitch - shard if segment.pitch else 0
    # Every rank gets the same result for a tensor that is not sharded, so the first rank judges it for all.
    first, end = segment.bounds[rank : rank + 2] if segment.bounds else (0, segment.size if rank == 0 else 0)
    return segment.key, segment.offset, segment.size, shard, gap, first, end


class PlaceSample:
    """
    Records the magnitudes at the watched positions ("places") of some gradients, to find out whether a quantizer loses
    them.

    Construct the sample before `flat` is averaged, and wait for the all-reduce that `agree` starts. Call `verdicts`
    once `flat` holds the average.

    Args:
        segments: Say where each watched gradient lies in `flat`.
        rows: For each segment, the index of its row in the matrices in which `LostValueWatch` keeps the history of
            each place.
        fractions: The places, as fixed-point fractions of a tensor's size. They are the same for every tensor.

    Attributes:
        largest: A matrix `[segments, places]` of binary exponents. They are this rank's until `agree` has finished.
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
        """
        Starts an all-reduce, and returns its `Work` to wait on. The all-reduce sets `self.largest` to the largest
        binary exponent that any rank's gradient has at each sampled position.
        """
        return self._transport.all_reduce(self.largest, dist.ReduceOp.MAX)

    def verdicts(self) -> tuple[Tensor, Tensor]:
        """
        Returns two boolean matrices `[gradients, sampled positions]`: which sampled values this rank can judge, and
        which the quantizer has lost. The second matrix is meaningful only where the first is true.

        The flat tensor must hold the average by now. A value can be judged if it is this rank's to check (in its slice
        of a reduce-scattered gradient, and otherwise on rank 0), some rank's gradient was nonzero there, and all is
        finite. A value was lost if its average is zero, or is far larger than every rank's gradient and so is mostly
        noise.
        """
        average, largest = _exponents(self._flat[self._indices]), self.largest.int()
        is_judged = self._is_own & (largest > 0) & (torch.maximum(average, largest) < _NOT_FINITE)
        return is_judged, (average == 0) | (average >= largest + _DROWNED_EXPONENT)


class LostValueWatch:
    """
    Finds the gradients of one model in which a quantizer keeps losing small values, and tells `policy` to send them in
    16 bits.

    For a fixed set of positions ("places") in each gradient, the watch counts in how many samples in a row the value
    was lost, which means that its average arrived as zero or as mostly noise. That count is the place's "streak".

    A decision takes three backward passes. The first takes the sample. In the second, the ranks add up their counts.
    In the third, the host reads the sums and updates the policy. So the host never waits for the GPU's current work,
    and all ranks switch a tensor in the same pass.
    """

    def __init__(self, policy: CodecPolicy, transport: Peers, device: torch.device) -> None:
        self._policy, self._transport, self._device = policy, transport, device
        # A tensor is divided into equal parts, with one place at a random position in each part. Evenly spaced places
        # could all fall into one column.
        part, draw = 2**_FRACTION_BITS // _PLACES, random.Random(0).randrange
        fractions = torch.tensor([index * part + draw(part) for index in range(_PLACES)], device="cpu")
        self._fractions = to_device(fractions, device)
        # Local steps send a tensor in several pieces, and each piece needs its own row in the two tables below.
        # `_rows` maps a tensor's key and a piece's number to that row. `_pieces` counts each tensor's pieces in this
        # pass.
        self._rows: dict[tuple[int, int], int] = {}
        self._pieces = Counter[int]()
        self._streaks = torch.zeros(0, _PLACES, dtype=torch.int8, device=device)
        self._last_largest = torch.zeros(0, _PLACES, dtype=torch.uint8, device=device)
        # One column for each tensor. Row 0 counts the places that have been judged, and row `n` counts the places with
        # a streak of at least `n`.
        self._counts = torch.zeros(1 + len(_MAX_LOST_SHARES), len(policy.names), dtype=torch.float32, device=device)
        self._was_sampled = False
        self._shared: HostCopy | None = None

    def begin(self, is_sampled: bool) -> Iterator[Job]:
        """
        Yields at most one job (a generator of collectives), which sums over the ranks the counts of small gradient
        values that the quantizer has lost. The job is due if the previous backward pass was sampled.

        Before that, if the previous pass has computed such sums, the tensors that lose too many values are switched to
        16 bits. `is_sampled` says whether this pass is sampled. In each backward pass, every rank must iterate over
        this generator before it averages any gradient.
        """
        if self._shared is not None:
            self._move_tensors(self._shared.get())
            self._shared = None
        self._pieces.clear()
        has_counts, self._was_sampled = self._was_sampled, is_sampled
        if has_counts:
            yield self._share_counts()

    def _share_counts(self) -> Job:
        """
        Returns a job (a generator of collectives) that sums this rank's counts over the ranks, starts to copy the sums
        to the host, and resets the counts to zero.

        For each tensor, the counts say how many watched positions were judged, and how many of those lost their value
        in one sample, in two samples in a row, and so on. A value is lost if it rounds to zero or drowns in noise.
        """
        shared = self._counts.clone()
        self._counts.zero_()
        yield self._transport.all_reduce(shared)
        self._shared = HostCopy(shared)

    def _move_tensors(self, counts: Tensor) -> None:
        """
        Has each gradient sent as bfloat16 from now on, if the quantizer keeps losing too many of its sampled values.

        `counts` is summed over the ranks, and has one column for each gradient. Row 0 counts the sampled positions
        that could be checked. Row `n` counts those whose value was lost in at least `n` samples in a row.
        """
        limits = torch.tensor(_MAX_LOST_SHARES, device="cpu")[:, None] * counts[0].clamp(min=_FEWEST_PLACES)
        self._policy.move_to_16_bits(set((counts[1:] > limits).any(0).nonzero().flatten().tolist()))

    def sample(self, transport: Transport, flat: Tensor, segments: Sequence[Segment]) -> PlaceSample | None:
        """
        Records the magnitudes at 256 fixed positions of each gradient in `flat`, before `flat` is averaged, to find
        values that the quantizer loses. `segments` say where each gradient lies. Wait for the result's `agree`, and
        pass the result to `judge` once `flat` is averaged.

        Only the matrices that a quantizer will round are sampled. Returns `None` if `segments` has no such matrix.
        """
        watched, rows = [], []
        for segment in segments:
            is_matrix = segment.size >= _SMALLEST_TENSOR and max(segment.shape) < segment.size
            if is_matrix and not segment.exact and segment.key not in self._policy.in_16_bits:
                watched.append(segment)
                rows.append(self._rows.setdefault((segment.key, self._pieces[segment.key]), len(self._rows)))
                self._pieces[segment.key] += 1
        return PlaceSample(transport, flat, watched, rows, self._fractions) if watched else None

    def judge(self, sample: PlaceSample) -> None:
        """
        Checks which of the gradient values in `sample` the quantizer has lost, so that their average is zero or mostly
        noise. Call it once the sampled tensor holds its average.

        A lost value makes its streak (the number of losses in a row) longer, and a value that arrived resets its
        streak. A streak stops at 4, and grows past 2 only if the gradient has changed. For each tensor, the number of
        positions that have reached each length of streak is then added to this rank's counts.
        """
        if missing := len(self._rows) - len(self._streaks):
            self._streaks = torch.nn.functional.pad(self._streaks, (0, 0, 0, missing), value=_NEVER_JUDGED)
            self._last_largest = torch.nn.functional.pad(self._last_largest, (0, 0, 0, missing))
        parts = (sample.rows, sample.keys, sample.largest, *sample.verdicts())
        rows, keys, largest, is_judged, is_lost = (each.to(self._device) for each in parts)
        before = self._streaks[rows]
        # The same gradient always rounds the same way, as in the replay of `comm-bench`. A place that is zero by
        # chance then stays zero, so a tensor's streaks grow past 2 only if its gradient has changed.
        may_grow = (largest != self._last_largest[rows]).any(1, keepdim=True) | (before < 2)
        longer = (before.clamp(min=0) + may_grow).clamp_(max=len(_MAX_LOST_SHARES))
        self._streaks[rows] = streaks = torch.where(is_judged, longer * is_lost, before)
        self._last_largest[rows] = largest
        lengths = torch.arange(len(self._counts), device=self._device)[:, None, None]
        self._counts.index_add_(1, keys, (streaks >= lengths).sum(2, dtype=torch.float32))
