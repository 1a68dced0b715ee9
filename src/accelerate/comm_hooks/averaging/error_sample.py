"""
Measures the error that a lossy hook really causes, for the statistics `relative_error` and `worst_tensor_error`.

The error is measured only in the few steps that `is_sampled` selects:

1. Before a flat tensor of gradients is averaged, every 307th value is copied.
2. The copies are averaged by an uncompressed all-reduce, while the hook averages the whole tensor.
3. The hook's results at those positions are compared with the exact averages.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from ..codecs.transfer import to_device
from ..collectives.segment import Segment
from ..runtime.batched import zero_each
from ..runtime.clock import is_capturing
from ..runtime.executor import Job, Works, as_one_job
from ..runtime.stats import Stats, is_sampled
from ..runtime.transport import Peers, Transport
from .codec_policy import CodecPolicy
from .lost_values import LostValueWatch


# The distance between two sampled values. It is a prime far from any power of two, so that the sample does not follow
# one column or diagonal of a matrix.
_STRIDE = 307
# The first sampled position advances by this much with each step, so that successive samples cover a matrix evenly.
_SHIFT = 190
# Fewer sampled values than this give no reliable error for a tensor, so all such tensors are pooled.
_FEWEST_VALUES = 16


class ErrorSample:
    """
    Measures a hook's error on one flat tensor in one step, from a sample of the tensor's values.

    Construct the sample before the hook averages `flat`, and run the job (a generator of collectives) that `average`
    returns. Call `compare` once `flat` holds the hook's result.

    Args:
        segments: Say where each gradient lies in `flat`.
        sync: The number of this backward pass, which decides where the sample starts.
        lost_values: If given, this watch also samples `flat`, to look for small values that the codec loses.
    """

    def __init__(
        self,
        transport: Transport,
        flat: Tensor,
        segments: Sequence[Segment],
        sync: int,
        lost_values: LostValueWatch | None,
    ) -> None:
        self._transport = transport
        self._flat = flat
        self._slices = [segment.result_slice(transport.rank) for segment in segments]
        self._first = sync * _SHIFT % min(_STRIDE, len(flat))
        self._exact = flat[self._first :: _STRIDE].float() / transport.size
        self._lost_values = lost_values
        self._places = lost_values.sample(transport, flat, segments) if lost_values else None

    def average(self) -> Job:
        """
        Returns a job (a generator of collectives) that averages the sampled gradient values over the ranks with an
        uncompressed all-reduce, as the reference for the hook's result.

        If a sample was also taken to find small values that the codec loses, the job runs that sample's all-reduce
        too.
        """
        works = Works([self._transport.all_reduce(self._exact)])
        if self._places is not None:
            works.append(self._places.agree())
        yield works

    def _sampled_before(self, index: int) -> int:
        """
        Returns how many of the sampled positions, which are every 307th of the flat gradient tensor, lie before
        position `index`.
        """
        return -((self._first - index) // _STRIDE)

    def compare(self) -> Tensor:
        """
        Compares the hook's result, which the flat tensor must hold by now, with the exact average of the sample.

        Returns a tensor of three values: the squared norm of the error, the squared norm of the exact average, and the
        largest mean relative error that any one gradient has. All three cover only the sampled values. If a
        `LostValueWatch` was given, it also checks now which small values the codec has lost.
        """
        if self._lost_values is not None and self._places is not None:
            self._lost_values.judge(self._places)
        error = self._flat[self._first :: _STRIDE].float() - self._exact
        kept = [self._sampled_before(index) for where in self._slices for index in (where.start, where.stop)]
        edges = [0, *kept, len(error)]
        # After a reduce-scatter, only this rank's slices hold a result. The values between them must not count.
        between = [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2]) if start < stop]
        zero_each([values[where] for values in (error, self._exact) for where in between])
        is_nonzero = self._exact != 0
        relative_errors = torch.where(is_nonzero, (error / self._exact).abs_(), 0)
        by_tensor = self._sum_by_tensor(torch.stack([relative_errors.clamp_(max=1), is_nonzero]))
        return torch.stack([error.square().sum(), self._exact.square().sum(), _worst(by_tensor)])

    def _sum_by_tensor(self, rows: Tensor) -> Tensor:
        """
        Sums per-value figures over each gradient of the flat tensor, and returns a matrix `[n, gradients]`.

        `rows` is a matrix `[n, sampled values]`, with one row for each figure and one column for each sampled
        position. The columns that belong to the same gradient are added up.
        """
        edges = [self._sampled_before(where.start) for where in self._slices] + [rows.shape[1]]
        running = torch.nn.functional.pad(rows.cumsum(1), (1, 0))
        return running[:, to_device(torch.tensor(edges, device="cpu"), rows.device)].diff()


def _worst(by_tensor: Tensor) -> Tensor:
    """
    Returns the largest mean relative error that any tensor has in a sample.

    Tensors with fewer than 16 sampled values are pooled and count as one tensor. If the pool has too few values as
    well, it is ignored, and if no tensor is left the result is 0.

    Args:
        by_tensor: A matrix `[2, tensors]`. Row 0 holds each tensor's sum of `min(|error / exact|, 1)` over its sampled
            values. Row 1 holds the number of values in that sum.
    """
    pooled = (by_tensor * (by_tensor[1] < _FEWEST_VALUES)).sum(1, keepdim=True)
    sums, counts = torch.cat([by_tensor, pooled], 1)
    return torch.where(counts < _FEWEST_VALUES, 0, sums / counts).max()


class ErrorSampler:
    """
    Measures the error of one model's hook in occasional steps, and reports the error to `stats`.

    For each sync (a backward pass that averages gradients), every rank calls `begin`, runs `first_jobs`, passes each
    flat tensor to `sample` or `run_and_compare`, and calls `finish`. If the model's codec can lose small values, the
    sampler also drives the `LostValueWatch` that looks for them.

    Args:
        enabled: Whether to sample at all. Exact averages need no samples.
        policy: Says whether a codec in use can lose small values, and is told which tensors to send in 16 bits.
        peers: The ranks that must agree on which tensors have lost small values.
    """

    def __init__(self, stats: Stats, device: torch.device, enabled: bool, policy: CodecPolicy, peers: Peers) -> None:
        self._lost_values = LostValueWatch(policy, peers, device) if policy.loses_small_values else None
        self._stats = stats
        self._device = device
        self._enabled = enabled
        self._syncs = 0
        self._samples: list[ErrorSample] = []
        self._figures: list[Tensor] = []
        # Whether the error is measured in the current backward pass.
        self.active = False

    def begin(self) -> None:
        """
        Counts a new backward pass, and sets `active` to whether the compression error is measured in this pass. It
        never is if sampling is disabled, or during a CUDA graph capture.
        """
        self._syncs += 1
        self.active = self._enabled and is_sampled(self._syncs) and not is_capturing(self._device)

    def first_jobs(self) -> Iterator[Job]:
        """
        Yields at most one job (a generator of collectives), in which the ranks add up their counts of the small
        gradient values that the quantizer has lost.

        The job is due in the backward pass after a sampled one, if a codec in use can lose small values and no CUDA
        graph is being captured.

        Iterate over this generator in every backward pass before the first tensor is averaged, because the iteration
        also acts on the sums from the previous pass, and may move a tensor to a finer codec.
        """
        if self._lost_values is not None and not is_capturing(self._device):
            yield from self._lost_values.begin(self.active)

    def sample(self, transport: Transport, flat: Tensor, segments: Sequence[Segment]) -> Job:
        """
        Copies every 307th value of `flat`, a flat tensor of gradients whose positions `segments` give, and returns the
        job (a generator of collectives) that averages the sample exactly.

        Call this method only while `active` is true, and before the hook averages `flat`. `finish` compares the hook's
        result with the exact one, to measure the compression error.
        """
        self._samples.append(ErrorSample(transport, flat, segments, self._syncs, self._lost_values))
        return self._samples[-1].average()

    def run_and_compare(
        self,
        jobs: Iterable[Job],
        transport: Transport,
        flat: Tensor,
        segments: Sequence[Segment],
        replicas: int = 0,
        finds_lost_values: bool = True,
    ) -> Job:
        """
        Returns a job (a generator of collectives) that runs `jobs`, which average `flat`, and measures their
        compression error if `active` is true.

        Unlike with `sample`, the job compares the results as soon as `jobs` have ended, so the caller may reuse `flat`
        before `finish`.

        Args:
            segments: Say where each gradient lies in `flat`.
            replicas: Under HSDP, a second lossy average may follow this one. This is then the number of replicas in
                that average, and otherwise 0. The squared error is divided by `replicas`, since the second average
                shrinks it, and the gradient's norm is left for the second average to count.
            finds_lost_values: Whether to look also for small values that the quantizer loses. Of two lossy averages in
                a row, only one should look.
        """
        lost_values = self._lost_values if finds_lost_values else None
        samples = [ErrorSample(transport, flat, segments, self._syncs, lost_values)] if self.active else []
        yield from as_one_job(chain([sample.average() for sample in samples], jobs))
        for sample in samples:
            self._figures.append(figures := sample.compare().to(self._device))
            if replicas:
                figures[0].div_(replicas)
                figures[1].zero_()

    def finish(self, reports: bool = True) -> None:
        """
        Ends a backward pass, and sends any compression errors that were measured in it to the statistics.

        Every tensor that was passed to `sample` must hold its average by now. With `reports=False`, the errors are
        discarded.
        """
        self._figures += [sample.compare().to(self._device) for sample in self._samples]
        self._samples = []
        if self._figures and reports:
            each = torch.stack(self._figures)
            self._stats.add_error_sample(torch.cat([each[:, :2].sum(0), each[:, 2:].amax(0)]))
        self._figures = []
