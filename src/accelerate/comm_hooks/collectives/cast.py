"""All-reduce by the backend itself, in the values' own type or in 16 bits."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..codecs.cast import CastCodec
from ..runtime.executor import Job
from ..runtime.transport import Transport
from .base import Timer
from .encoded import EncodedCollective
from .segment import Segment, Span, join_spans


def _average_spans(transport: Transport, timer: Timer, flat: Tensor, spans: Sequence[Span], wire: torch.dtype) -> Job:
    """Averages `spans` in one all-reduce of type `wire`. For a whole bucket, the bits are those of torch's hook."""
    spans = join_spans(spans)
    if len(spans) == 1 and wire == flat.dtype:
        yield transport.all_reduce(spans[0].of(flat).div_(transport.size))
    elif spans:
        sizes = [span.size for span in spans]
        with timer("encode"):
            message = flat.new_empty(sum(sizes), dtype=wire)
            for piece, span in zip(message.split(sizes), spans):
                piece.copy_(span.of(flat))
            message.div_(transport.size)
        yield transport.all_reduce(message)
        with timer("decode"):
            for piece, span in zip(message.split(sizes), spans):
                span.of(flat).copy_(piece)


class CastCollective(EncodedCollective):
    """
    Averages with the backend's own all-reduce. Its reduce-scatter and all-gather are inherited, since not every
    backend's take uneven shards.
    """

    _codec: CastCodec

    def all_reduce(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        for exact, wire in ((False, self._codec.for_vectors(flat.dtype).dtype), (True, flat.dtype)):
            if spans := [segment.span for segment in segments if segment.size and segment.exact == exact]:
                yield _average_spans(self._transport, self._timer, flat, spans, wire)
