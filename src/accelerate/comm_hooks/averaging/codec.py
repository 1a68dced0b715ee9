"""Defines the averager of the hooks that only encode gradients, such as `bf16` and `int4`."""

from collections.abc import Iterator

from ..codecs.base import Codec
from ..collectives.base import Collective
from ..collectives.selection import intra_node_codec, runs_hierarchically, uses_backend_all_reduce
from ..config.schema import Hook
from ..runtime.executor import Job
from .base import Averager, Context
from .bucket import Bucket
from .codec_policy import PerTensorCollective


class CodecAverager(Averager):
    """
    Averages each bucket through a collective that sends the values encoded by `codec`. Keeps no state between steps.

    All ranks must construct the averager together, because the constructor may open connections.

    Attributes:
        for_sharded: The collective that reduce-scatters the gradients of which each rank needs only a slice.
        for_whole: The collective that all-reduces all other gradients. It is the same object as `for_sharded`, unless
            other code replaces it.
    """

    can_be_captured = True

    def __init__(self, context: Context, codec: Codec) -> None:
        super().__init__(context)
        within_node = context.options["within_node"]
        self.for_sharded = PerTensorCollective(self.transport, codec, self.stats.timing, within_node, context.policy)
        self.for_whole: PerTensorCollective | Collective = self.for_sharded
        within = intra_node_codec(within_node) if runs_hierarchically(self.transport.topology, within_node) else codec
        # Kernels are loaded now. Loading them at their first use would slow down a backward pass that `auto` may be
        # timing.
        self.startup_note = codec.load_kernels(context.device) or within.load_kernels(context.device)
        self.for_sharded.connect()
        self.uses_backend = uses_backend_all_reduce(codec, within_node, self.transport.is_gloo)

    def reduce(self, bucket: Bucket) -> Iterator[Job]:
        if segments := bucket.layout.whole_segments:
            yield from self.for_whole.all_reduce(bucket.buffer, segments)
        if segments := bucket.layout.sharded_segments:
            yield from self.for_sharded.reduce_scatter(bucket.buffer, segments)


def make_averager(hook: Hook, context: Context) -> Averager:
    """
    Returns a new `Averager`, the object that averages one model's buckets with the algorithm of the built-in `hook`.
    `context` describes the model, the ranks and the hook's options.

    A hook is implemented by a subclass of either `Averager` or `Codec`. A codec only encodes and decodes values, so it
    is wrapped in a `CodecAverager`, which sends them.
    """
    implementation = hook.implementation()
    if issubclass(implementation, Codec):
        return CodecAverager(context, implementation.seeded(context.options.get("random_seed", 0)))
    return implementation(context)
