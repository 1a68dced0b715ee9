"""All-reduce in the gradients' own type, or in 16 bits."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..codecs.cast import EXACT, CastCodec
from ..collectives.encoded import EncodedCollective
from ..executor import Job
from ..layout import Bucket, Span, join_spans
from ..link import Link
from ..stats import Stats
from .base import Context, Reducer


def average_spans(link: Link, stats: Stats, buffer: Tensor, spans: Sequence[Span], wire: torch.dtype) -> Job:
    """One collective, which for a whole bucket does the very sums that torch's hook does."""
    spans = join_spans(spans)
    if len(spans) == 1 and wire == buffer.dtype:
        yield link.all_reduce(spans[0].of(buffer).div_(link.size))
    elif spans:
        sizes = [span.size for span in spans]
        with stats.timing("encode"):
            message = buffer.new_empty(sum(sizes), dtype=wire)
            for piece, span in zip(message.split(sizes), spans):
                piece.copy_(span.of(buffer))
            message.div_(link.size)
        yield link.all_reduce(message)
        with stats.timing("decode"):
            for piece, span in zip(message.split(sizes), spans):
                span.of(buffer).copy_(piece)


class ExactReducer(Reducer):
    wire: torch.dtype | None = None

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        codec = EXACT if self.wire is None else CastCodec(self.wire)
        self._collective = EncodedCollective(self.link, codec, timing=self.stats.timing)

    def reduce(self, bucket: Bucket) -> Iterator[Job]:
        buffer = bucket.buffer
        wire = self.wire if self.wire is not None and buffer.element_size() > 2 else buffer.dtype
        whole = {slot: span for slot, span in bucket.layout.spans.items() if slot.bounds is None}
        for exact, dtype in ((False, wire), (True, buffer.dtype)):
            if spans := [span for slot, span in whole.items() if slot.exact == exact]:
                yield average_spans(self.link, self.stats, buffer, spans, dtype)
        yield from self._collective.reduce_scatter(buffer, bucket.layout.sharded_segments)


class Fp16Reducer(ExactReducer):
    wire = torch.float16


class Bf16Reducer(ExactReducer):
    wire = torch.bfloat16
