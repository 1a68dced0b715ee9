"""Measures a hook's true error, by averaging a thin sample of the gradient exactly as well."""

import torch

from .executor import Job
from .layout import Bucket
from .link import Link


# A prime, so that the sample does not run down one column of a matrix.
_STRIDE = 257
_EVERY = 32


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

    def squares(self) -> torch.Tensor:
        """The squared norms of the error and of the exact average, once the bucket holds its result."""
        error = self._bucket.buffer[self._first :: _STRIDE].float() - self._exact
        for span in self._bucket.layout.foreign_spans(self._link.rank):
            start, stop = (-((self._first - edge) // _STRIDE) for edge in span)
            error[start:stop] = self._exact[start:stop] = 0
        return torch.stack([torch.linalg.vector_norm(error), torch.linalg.vector_norm(self._exact)]).square_()
