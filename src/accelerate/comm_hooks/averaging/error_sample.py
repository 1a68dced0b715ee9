"""Measures a hook's true error, by averaging a thin sample of the gradient exactly as well."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..codecs.transfer import to_device
from ..collectives.segment import Segment
from ..runtime.batched import zero_each
from ..runtime.executor import Job
from ..runtime.transport import Transport
from ..stats import Stats


# A prime, so that the sample does not run down one column of a matrix.
_STRIDE = 257
_EVERY = 32
# Tensors with fewer sampled values are judged together.
_FEWEST_VALUES = 16


def is_sampled(exchange: int) -> bool:
    """Whether to sample this exchange, counting from 1. Powers of two give a short training run a figure too."""
    return exchange % _EVERY == 0 or exchange.bit_count() == 1


class ErrorSample:
    """Copies some values of a flat tensor before the hook replaces them."""

    def __init__(self, transport: Transport, flat: Tensor, segments: Sequence[Segment], exchange: int) -> None:
        self._transport = transport
        self._flat = flat
        self._slices = [segment.kept_by(transport.rank) for segment in segments]
        self._first = exchange % min(_STRIDE, len(flat))
        self._exact = flat[self._first :: _STRIDE].to(torch.float32, copy=True)

    def average(self) -> Job:
        yield self._transport.all_reduce(self._exact.div_(self._transport.size))

    def _sampled_before(self, index: int) -> int:
        return -((self._first - index) // _STRIDE)

    def compare(self) -> Tensor:
        """The squared norms of the error and of the exact average, and `_worst`. The tensor must hold its result."""
        error = self._flat[self._first :: _STRIDE].float() - self._exact
        kept = [self._sampled_before(index) for where in self._slices for index in (where.start, where.stop)]
        edges = [0, *kept, len(error)]
        foreign = [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2]) if start < stop]
        zero_each([values[where] for values in (error, self._exact) for where in foreign])
        return torch.stack([error.square().sum(), self._exact.square().sum(), self._worst(error)])

    def _worst(self, error: Tensor) -> Tensor:
        """The mean error of a tensor's values, each as a share of itself and at most 1, for the worst tensor."""
        judged = self._exact != 0
        shares = torch.where(judged, (error / self._exact).abs_().clamp_(max=1), 0)
        running = torch.nn.functional.pad(torch.stack([shares, judged]).cumsum(1), (1, 0))
        edges = [self._sampled_before(where.start) for where in self._slices] + [len(error)]
        by_tensor = running[:, to_device(torch.tensor(edges, device="cpu"), error.device)].diff()
        pooled = (by_tensor * (by_tensor[1] < _FEWEST_VALUES)).sum(1, keepdim=True)
        sums, counts = torch.cat([by_tensor, pooled], 1)
        return torch.where(counts < _FEWEST_VALUES, 0, sums / counts).max()


class ErrorSampler:
    """Samples the gradients of some exchanges, and reports the error to `stats`."""

    def __init__(self, stats: Stats, device: torch.device, enabled: bool) -> None:
        self._stats = stats
        self._device = device
        self._enabled = enabled
        self._exchanges = 0
        self._samples: list[ErrorSample] = []
        self._figures: list[Tensor] = []
        # Whether the current exchange is sampled.
        self.active = False

    def begin(self) -> None:
        self._exchanges += 1
        self.active = self._enabled and is_sampled(self._exchanges)

    def sample(self, transport: Transport, flat: Tensor, segments: Sequence[Segment]) -> Iterator[Job]:
        """The job that averages a sample exactly, if one is due. Call it before `flat` is reduced."""
        if self.active:
            self._samples.append(ErrorSample(transport, flat, segments, self._exchanges))
            yield self._samples[-1].average()

    def compare(self) -> None:
        """Compares the samples with the results, which their tensors must hold by now, and lets go of those."""
        self._figures += [sample.compare().to(self._device) for sample in self._samples]
        self._samples = []

    def finish(self, reports: bool = True) -> None:
        """Ends an exchange."""
        self.compare()
        if self._figures and reports:
            each = torch.stack(self._figures)
            self._stats.add_error_sample(torch.cat([each[:, :2].sum(0), each[:, 2:].amax(0)]))
        self._figures = []
