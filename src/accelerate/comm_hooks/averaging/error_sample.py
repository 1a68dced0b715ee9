"""Measures a hook's true error, by averaging a thin sample of the gradient exactly as well."""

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
from .starvation import StarvationWatch


# A prime far from any power of two, so that the sample runs down no column or diagonal of a matrix.
_STRIDE = 307
# Moves each sample far from the last, so that together they cover a matrix evenly.
_SHIFT = 190
# Tensors with fewer sampled values are judged together.
_FEWEST_VALUES = 16


class ErrorSample:
    """
    Copies some values of a flat tensor before the hook replaces them.

    Args:
        starvation: If given, it takes a sample of its own from the same tensor.
    """

    def __init__(
        self,
        transport: Transport,
        flat: Tensor,
        segments: Sequence[Segment],
        sync: int,
        starvation: StarvationWatch | None,
    ) -> None:
        self._transport = transport
        self._flat = flat
        self._slices = [segment.kept_by(transport.rank) for segment in segments]
        self._first = sync * _SHIFT % min(_STRIDE, len(flat))
        self._exact = flat[self._first :: _STRIDE].float() / transport.size
        self._starvation = starvation
        self._places = starvation.sample(transport, flat, segments) if starvation else None

    def average(self) -> Job:
        """The job that averages the copied values exactly."""
        works = Works([self._transport.all_reduce(self._exact)])
        if self._places is not None:
            works.append(self._places.agree())
        yield works

    def _sampled_before(self, index: int) -> int:
        return -((self._first - index) // _STRIDE)

    def compare(self) -> Tensor:
        """The squared norms of the error and of the exact average, and `_worst`. The tensor must hold its result."""
        if self._starvation is not None and self._places is not None:
            self._starvation.judge(self._places)
        error = self._flat[self._first :: _STRIDE].float() - self._exact
        kept = [self._sampled_before(index) for where in self._slices for index in (where.start, where.stop)]
        edges = [0, *kept, len(error)]
        foreign = [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2]) if start < stop]
        zero_each([values[where] for values in (error, self._exact) for where in foreign])
        judged = self._exact != 0
        shares = torch.where(judged, (error / self._exact).abs_(), 0)
        by_tensor = self._sum_by_tensor(torch.stack([shares.clamp_(max=1), judged]))
        return torch.stack([error.square().sum(), self._exact.square().sum(), _worst(by_tensor)])

    def _sum_by_tensor(self, rows: Tensor) -> Tensor:
        edges = [self._sampled_before(where.start) for where in self._slices] + [rows.shape[1]]
        running = torch.nn.functional.pad(rows.cumsum(1), (1, 0))
        return running[:, to_device(torch.tensor(edges, device="cpu"), rows.device)].diff()


def _worst(by_tensor: Tensor) -> Tensor:
    """The mean error of a tensor's values, each as a share of itself and at most 1, for the worst tensor."""
    pooled = (by_tensor * (by_tensor[1] < _FEWEST_VALUES)).sum(1, keepdim=True)
    sums, counts = torch.cat([by_tensor, pooled], 1)
    return torch.where(counts < _FEWEST_VALUES, 0, sums / counts).max()


class ErrorSampler:
    """Samples the gradients of some syncs, and reports the error to `stats`."""

    def __init__(self, stats: Stats, device: torch.device, enabled: bool, policy: CodecPolicy, peers: Peers) -> None:
        self._starvation = StarvationWatch(policy, peers, device) if policy.can_starve else None
        self._stats = stats
        self._device = device
        self._enabled = enabled
        self._syncs = 0
        self._samples: list[ErrorSample] = []
        self._figures: list[Tensor] = []
        # Whether the current sync is sampled.
        self.active = False

    def begin(self) -> None:
        self._syncs += 1
        self.active = self._enabled and is_sampled(self._syncs) and not is_capturing(self._device)

    def first_jobs(self) -> Iterator[Job]:
        """To be run before the first tensor of a sync is reduced."""
        if self._starvation is not None and not is_capturing(self._device):
            yield from self._starvation.begin(self.active)

    def sample(self, transport: Transport, flat: Tensor, segments: Sequence[Segment]) -> Job:
        """Returns the job that averages a sample exactly. Call it in an `active` sync, before `flat` is reduced."""
        self._samples.append(ErrorSample(transport, flat, segments, self._syncs, self._starvation))
        return self._samples[-1].average()

    def checking(
        self,
        jobs: Iterable[Job],
        transport: Transport,
        flat: Tensor,
        segments: Sequence[Segment],
        replicas: int = 0,
        finds_starvation: bool = True,
    ) -> Job:
        """
        One job that runs `jobs`, which average `flat`, and compares a sample with their result if one is due.

        Args:
            replicas: If a second lossy average follows, over how many. This one then only adds its part of the error.
            finds_starvation: Whether to look for starved values. Of two lossy averages in a row, only one should.
        """
        starvation = self._starvation if finds_starvation else None
        samples = [ErrorSample(transport, flat, segments, self._syncs, starvation)] if self.active else []
        yield from as_one_job(chain([sample.average() for sample in samples], jobs))
        for sample in samples:
            self._figures.append(figures := sample.compare().to(self._device))
            if replicas:
                figures[0].div_(replicas)
                figures[1].zero_()

    def finish(self, reports: bool = True) -> None:
        """Ends a sync. The tensors that `sample` was given must hold their results."""
        self._figures += [sample.compare().to(self._device) for sample in self._samples]
        self._samples = []
        if self._figures and reports:
            each = torch.stack(self._figures)
            self._stats.add_error_sample(torch.cat([each[:, :2].sum(0), each[:, 2:].amax(0)]))
        self._figures = []
