"""Wraps a collective, and scales the tensors into the range of that collective's codec. `scaler.py` explains how."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from ..codecs.base import Codec
from ..runtime.executor import Job, Works, as_one_job
from ..runtime.transport import Transport
from .base import Collective, Timer
from .fused import fastest
from .scaler import Scaler
from .segment import Segment


def _scaler_for(segments: tuple[Segment, ...]) -> Scaler | None:
    rounded = [segment for segment in segments if segment.size and not segment.exact]
    return fastest(Scaler)(rounded) if rounded else None


class ScaledCollective(Collective):
    """Scales the segments before `inner` averages them, if any of `codecs` lacks the range of the segments' type."""

    def __init__(self, inner: Collective, codecs: Sequence[Codec], transport: Transport, timer: Timer) -> None:
        self._inner, self._transport, self._timer = inner, transport, timer
        self._has_range_of: Callable[[torch.dtype], bool] = cache(
            lambda dtype: all(codec.has_range_of(dtype) for codec in codecs)
        )
        self._scaler_for = cache(_scaler_for)

    def connect(self) -> None:
        self._inner.connect()

    def all_reduce(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        return self._scaled_if_needed(self._inner.all_reduce(flat, segments), flat, segments)

    def reduce_scatter(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        return self._scaled_if_needed(self._inner.reduce_scatter(flat, segments), flat, segments)

    def all_gather(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        return self._inner.all_gather(flat, segments)

    def _scaled_if_needed(self, jobs: Iterator[Job], flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        if self._has_range_of(flat.dtype) or (scaler := self._scaler_for(segments)) is None:
            return jobs
        return self._scaled(list(jobs), flat, scaler)

    def _scaled(self, jobs: list[Job], flat: Tensor, scaler: Scaler) -> Iterator[Job]:
        """
        Has the first of `jobs` scale the segments, and the job that ends last unscale them.

        Joining all jobs into one would be simpler. That job would be so long that many buckets would be in flight.
        """
        largest, jobs_left = flat, len(jobs)

        def run(job: Job) -> Job:
            nonlocal largest, jobs_left
            if job is jobs[0]:
                with self._timer("encode"):
                    largest = scaler.find_peaks(flat)
                yield self._transport.agree_on_largest(largest)
                with self._timer("encode"):
                    scaler.scale(flat, largest)
                yield from as_one_job([job])
            else:
                # The first job scales in this round, so the other jobs must sit the round out.
                yield Works()
                yield from job
            if not (jobs_left := jobs_left - 1):
                with self._timer("decode"):
                    scaler.unscale(flat, largest)

        return map(run, jobs)
