"""The INT hooks. They keep no state."""

from collections.abc import Iterator
from typing import ClassVar

from ..codecs.kernels import kernels_for
from ..codecs.quantized import Int1Codec, Int2Codec, Int4Codec, Int8Codec, QuantizedCodec
from ..collectives.encoded import EncodedCollective
from ..executor import Job
from ..layout import Bucket
from .base import Context, Reducer


class QuantizedReducer(Reducer):
    """Averages in `codec`. Beyond two ranks, the averages come back in `reply_codec` if there is one."""

    codec: ClassVar[type[QuantizedCodec]]
    reply_codec: ClassVar[type[QuantizedCodec] | None] = None
    uses_kernels = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        seed = context.options["random_seed"]
        reply_codec = (self.reply_codec or self.codec)(seed)
        self._collective = EncodedCollective(self.link, self.codec(seed), reply_codec, self.stats.timing)
        # Now, rather than in the middle of a backward pass that `auto` may be timing.
        kernels_for(context.device)

    def reduce(self, bucket: Bucket) -> Iterator[Job]:
        yield from self._collective.all_reduce(bucket.buffer, bucket.layout.whole_segments)
        yield from self._collective.reduce_scatter(bucket.buffer, bucket.layout.sharded_segments)


class Int8Reducer(QuantizedReducer):
    codec = Int8Codec


class Int4Reducer(QuantizedReducer):
    codec = Int4Codec


class Int2Reducer(QuantizedReducer):
    codec = Int2Codec


class Int1Reducer(QuantizedReducer):
    codec = Int1Codec
    reply_codec = Int2Codec
