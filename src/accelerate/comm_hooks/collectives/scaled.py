"""
Wraps a collective whose codec has a narrow numeric range, such as float16, and scales the tensors into that range.
`scaler.py` explains how.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from ..codecs.base import Codec
from ..runtime.executor import Job, Works, as_one_job
from ..runtime.transport import Transport
from .base import Collective, Timer
from .fused import fastest_subclass
from .scaler import Scaler
from .segment import Segment


def _scaler_for(segments: tuple[Segment, ...]) -> Scaler | None:
    """
    Returns a `Scaler`, which scales tensors into float16's range, for those of the tensors `segments` that are neither
    empty nor sent uncompressed (`exact`). Returns `None` if there is no such tensor.
    """
    rounded = [segment for segment in segments if segment.size and not segment.exact]
    return fastest_subclass(Scaler)(rounded) if rounded else None


class ScaledCollective(Collective):
    """
    Wraps the collective `inner`, so that values neither overflow nor underflow in a codec of narrow range, such as
    float16.

    If any of `codecs` lacks the range of a flat tensor's type, each tensor in it that is to be compressed is
    multiplied by a power of two before `inner` averages it, and is divided afterwards. Otherwise `inner` runs
    unchanged. An all-gather is never scaled.

    Args:
        codecs: All codecs that `inner` uses.
    """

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
        """
        Returns `jobs`, the generators of collectives that average the tensors `segments` of `flat`, with scaling added
        if it is needed.

        Scaling is needed if a codec lacks the numeric range of `flat.dtype` and at least one tensor is compressed.
        Every compressed tensor is then multiplied by a power of two before the jobs, and divided afterwards.
        """
        if self._has_range_of(flat.dtype) or (scaler := self._scaler_for(segments)) is None:
            return jobs
        return self._scaled(list(jobs), flat, scaler)

    def _scaled(self, jobs: list[Job], flat: Tensor, scaler: Scaler) -> Iterator[Job]:
        """
        Returns a wrapper for each of `jobs`, the generators of collectives that together average `flat`. When the
        wrappers run, `scaler` multiplies the tensors of `flat` by powers of two before any job sends, and divides them
        after all jobs have ended.

        The first job also has the ranks agree on the scales, and applies the scales. Whichever job ends last undoes
        them.

        Joining all jobs into one would be simpler. But a job advances by only one transfer whenever a new job starts,
        so such a long job would keep many buckets in flight.
        """
        # `flat` is only a placeholder, until the first job has set `largest`.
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
                # `Schedule` starts the second job before it resumes the first job, which scales only then. So the
                # other jobs begin with an empty wait.
                yield Works()
                yield from job
            if not (jobs_left := jobs_left - 1):
                with self._timer("decode"):
                    scaler.unscale(flat, largest)

        return map(run, jobs)
