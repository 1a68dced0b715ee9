"""Measures a hook's true error, by averaging a thin sample of the gradient exactly as well."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .executor import Job
from .layout import Bucket
from .link import Link


# A prime, so that the sample does not run down one column of a matrix.
_STRIDE = 257
_EVERY = 32
# Tensors with fewer sampled values are judged together.
_FEWEST_VALUES = 16


def is_sampled(exchange: int) -> bool:
    """Counting from 1: at powers of two, so that a short run has a figure, and then at a steady pace."""
    return exchange % _EVERY == 0 or exchange.bit_count() == 1


class ErrorSample:
    def __init__(self, link: Link, bucket: Bucket, exchange: int) -> None:
        self._link = link
        self._bucket = bucket
        self._first = exchange % min(_STRIDE, len(bucket.buffer))
        self._exact = bucket.buffer[self._first :: _STRIDE].to(torch.float32, copy=True)

    def average(self) -> Job:
        yield self._link.all_reduce(self._exact.div_(self._link.size))

    def _sampled_before(self, index: int) -> int:
        return -((self._first - index) // _STRIDE)

    def compare(self) -> Tensor:
        """Once the bucket holds its result: the squared norms of the error and the exact average, and `_worst`."""
        error = self._bucket.buffer[self._first :: _STRIDE].float() - self._exact
        for segment in self._bucket.layout.sharded_segments:
            edges = 0, *segment.bounds[self._link.rank : self._link.rank + 2], segment.size
            first, start, stop, last = (self._sampled_before(segment.offset + edge) for edge in edges)
            for foreign in (slice(first, start), slice(stop, last)):
                error[foreign] = self._exact[foreign] = 0
        return torch.stack([error.square().sum(), self._exact.square().sum(), self._worst(error)])

    def _worst(self, error: Tensor) -> Tensor:
        """The mean error of a tensor's values, each as a share of itself and at most 1, for the worst tensor."""
        judged = self._exact != 0
        shares = torch.where(judged, (error / self._exact).abs_().clamp_(max=1), 0)
        running = torch.nn.functional.pad(torch.stack([shares, judged]).cumsum(1), (1, 0))
        edges = [self._sampled_before(segment.offset) for segment in self._bucket.layout.segments] + [len(error)]
        by_tensor = running[:, torch.tensor(edges, device="cpu").to(error.device, non_blocking=True)].diff()
        pooled = (by_tensor * (by_tensor[1] < _FEWEST_VALUES)).sum(1, keepdim=True)
        sums, counts = torch.cat([by_tensor, pooled], 1)
        return torch.where(counts < _FEWEST_VALUES, 0, sums / counts).max()


def combine(samples: Sequence[ErrorSample], device: torch.device) -> Tensor:
    """What `compare` gives, for all buckets together."""
    each = torch.stack([sample.compare().to(device) for sample in samples])
    return torch.cat([each[:, :2].sum(0), each[:, 2:].amax(0)])
