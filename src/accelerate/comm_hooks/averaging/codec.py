"""The averager of every hook that is only a codec."""

from collections.abc import Iterator

from ..codecs.base import Codec
from ..collectives.base import Collective
from ..collectives.selection import intra_node_codec, leaves_it_to_backend, runs_hierarchically
from ..config.schema import Hook
from ..runtime.executor import Job
from .base import Averager, Context
from .bucket import Bucket
from .codec_policy import PerTensorCollective


class CodecAverager(Averager):
    """Hands each bucket to a collective in `codec`, and keeps no state."""

    can_be_captured = True

    def __init__(self, context: Context, codec: Codec) -> None:
        super().__init__(context)
        within_node = context.options["within_node"]
        self.for_sharded = PerTensorCollective(self.transport, codec, self.stats.timing, within_node, context.policy)
        self.for_whole: PerTensorCollective | Collective = self.for_sharded
        within = intra_node_codec(within_node) if runs_hierarchically(self.transport.topology, within_node) else codec
        # Now, rather than in the middle of a backward pass that `auto` may be timing.
        self.remark = codec.load_kernels(context.device) or within.load_kernels(context.device)
        self.for_sharded.connect()
        self.uses_backend = leaves_it_to_backend(codec, within_node, self.transport.is_gloo)

    def reduce(self, bucket: Bucket) -> Iterator[Job]:
        if segments := bucket.layout.whole_segments:
            yield from self.for_whole.all_reduce(bucket.buffer, segments)
        if segments := bucket.layout.sharded_segments:
            yield from self.for_sharded.reduce_scatter(bucket.buffer, segments)


def make_averager(hook: Hook, context: Context) -> Averager:
    """The averager that the hook's row names, or else one for the codec that it names."""
    implementation = hook.implementation()
    if issubclass(implementation, Codec):
        return CodecAverager(context, implementation.seeded(context.options.get("random_seed", 0)))
    return implementation(context)
