"""Keeps the range of values that travel in a narrower type, by scaling each tensor with a power of two."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..codecs.base import Codec
from ..runtime.batched import multiply_each, peaks
from ..runtime.executor import Job, Work, Works, as_one_job
from ..runtime.transport import Transport
from .base import Collective, Timer
from .segment import Segment


# A tensor's largest value ends just under 2 to this power, which leaves float16 room for the rounding of a sum.
_PEAK_EXPONENT = 15


def gather_peaks(tensors: Sequence[Tensor], transport: Transport) -> tuple[Work, Tensor]:
    """Starts to gather each tensor's largest magnitude, `[ranks, tensors]`. That takes fewer trips than reducing."""
    # NaN and inf travel in the values, whatever their scale.
    return transport.gather_vectors(peaks(tensors).nan_to_num_(0, 0))


def scales_for(largest: Tensor, exponent: int = _PEAK_EXPONENT) -> Tensor:
    """The powers of two that bring each column of `largest` just under `2**exponent`. They round nothing."""
    # Each must have a reciprocal.
    limit = 1022 if largest.dtype == torch.float64 else 126
    return torch.exp2((exponent - largest.amax(0).frexp().exponent).clamp_(-limit, limit).to(largest.dtype))


def _values_of(segment: Segment, flat: Tensor) -> Tensor:
    if not segment.pitch:
        return flat[segment.indices]
    return flat.view(-1, segment.pitch)[:, segment.offset : segment.offset + segment.bounds[1]]


class ScaledCollective(Collective):
    """Scales the segments before `inner` averages them, if any of `codecs` lacks their type's range."""

    def __init__(self, inner: Collective, codecs: Sequence[Codec], transport: Transport, timer: Timer) -> None:
        self._inner, self._codecs, self._transport, self._timer = inner, codecs, transport, timer

    def connect(self) -> None:
        self._inner.connect()

    def all_reduce(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        return self._jobs(self._inner.all_reduce, flat, segments)

    def reduce_scatter(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        return self._jobs(self._inner.reduce_scatter, flat, segments)

    def all_gather(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        return self._inner.all_gather(flat, segments)

    def _jobs(self, operation: Callable, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        if all(codec.has_range_of(flat.dtype) for codec in self._codecs):
            return operation(flat, segments)
        views = [_values_of(segment, flat) for segment in segments if segment.size and not segment.exact]
        return self._scaled(views, list(operation(flat, segments))) if views else operation(flat, segments)

    def _scaled(self, views: list[Tensor], jobs: list[Job]) -> Iterator[Job]:
        """The first job scales, and the last to end undoes that. As one long job, many buckets' would be in flight."""
        scales, left = [], len(jobs)

        def run(job: Job) -> Job:
            nonlocal left
            if job is jobs[0]:
                with self._timer("encode"):
                    work, largest = gather_peaks(views, self._transport)
                yield work
                with self._timer("encode"):
                    scales.append(scales_for(largest))
                    multiply_each(views, scales[0])
                yield from as_one_job([job])
            else:
                # The first job scales in this round.
                yield Works()
                yield from job
            if not (left := left - 1):
                with self._timer("decode"):
                    multiply_each(views, scales[0].reciprocal())

        return map(run, jobs)
