"""
Holds what all compressed collectives of one FSDP2 model share: the codecs (formats such as int8), the codec that
`comm_hook="auto"` has chosen, and the statistics.
"""

import torch
import torch.distributed as dist

from ...averaging.base import GradientSync
from ...averaging.codec_policy import CodecPolicy, PerTensorCollective
from ...averaging.error_sample import ErrorSampler
from ...codecs.base import Codec
from ...collectives.base import Collective
from ...collectives.selection import intra_node_codec, make_collective, runs_hierarchically, within_node_for_shards
from ...config.engine_options import UNROUNDED
from ...config.settings import Settings
from ...config.table import HOOKS, NO_HOOK
from ...runtime.clock import Timestamp, refuse_capture
from ...runtime.executor import run_overlapped
from ...runtime.stats import Stats
from ..auto.tuner import AutoTuner
from ..quantization.codecs import Int8Codec
from .fsdp_internals import ParameterGroup
from .mesh import Mesh
from .rounding import WeightRounding


class Compression:
    """
    Chooses the codec (a compressed format, such as int8) for each collective of one FSDP2 model, and records the
    timing and bytes of each backward pass.

    All ranks of `mesh`, which are those that train the model, must construct it together. `policy` records which
    gradients need a more precise codec than the one that `settings` choose.

    FSDP2 never waits for the `Work` that a reduce-scatter returns, so each of our collectives runs to its end on the
    calling thread. On a GPU that only queues the work on FSDP2's side stream, where it overlaps with compute as
    FSDP2's own collective would.

    Attributes:
        weight_codec: The codec for gathering weights under `weights=int8`, or else `None`.
        startup_note: A sentence about the codecs' kernels for the start-up message, or an empty string.
        awaits_all_reduce: Whether the script has put off HSDP's all-reduce with `set_requires_all_reduce(False)`. All
            backward passes up to the one that runs the all-reduce then count as one step.
    """

    def __init__(
        self, settings: Settings, mesh: Mesh, device: torch.device, stats: Stats, policy: CodecPolicy
    ) -> None:
        self.mesh, self.device, self.stats, self._policy = mesh, device, stats, policy
        self._within_node = within_node = settings.option("within_node")
        options = settings.all_options
        self._tuner = AutoTuner(options, mesh, stats, device) if settings.hook == "auto" else None
        self._hook = settings.name
        names, seed = self._tuner.candidates if self._tuner else [settings.name], options.get("random_seed", 0)
        self._codecs: dict[str, Codec] = {
            n: HOOKS[n].implementation().seeded(seed) for n in names if n != NO_HOOK.name
        }
        self.weight_codec = Int8Codec(seed) if settings.compressing_options else None
        self.rounding = WeightRounding()
        has_levels = runs_hierarchically(mesh.topology, within_node)
        self._intra_node = intra_node_codec(within_node) if has_levels and within_node not in UNROUNDED else None
        # The kernels are loaded now, and not in the middle of a backward pass that `auto` may be timing.
        codecs = filter(None, (*self._codecs.values(), self.weight_codec, self._intra_node))
        self.startup_note = max((codec.load_kernels(device) for codec in codecs), default="")
        for codec in self._codecs.values():
            policy.note_codec(codec)
        self.sampler = ErrorSampler(stats, device, settings.has_hook, policy, mesh)
        self._sync: GradientSync | None = None
        self.awaits_all_reduce = False

    def connect(self, params: ParameterGroup) -> None:
        """
        Sets up, before training starts, the connections between ranks that the compressed collectives will need for
        `params`, the parameters of one `fully_shard` call.

        All ranks must call it.
        """
        for codec in self._codecs.values():
            for group, between_replicas in ((params.shard_group, False), (params.replicate_group, True)):
                if group is not None and (own := self.codec_for(params, codec, between_replicas)):
                    self.for_gradients(group, own, between_replicas).connect()
        if self.weight_codec and params.shard_group is not None and self.may_round(params):
            self.for_weights(params.shard_group, self.weight_codec).connect()

    def _is_intra_node(self, params: ParameterGroup, between_replicas: bool) -> bool:
        """
        Returns whether the user's option `within_node`, and not `comm_hook`, chooses how one kind of the traffic of
        the FSDP2 parameters `params` is compressed.

        That is so under HSDP on several machines, if the traffic stays inside a machine and `within_node` is not
        "flat" (the value that treats all links alike). With `between_replicas`, the traffic is HSDP's all-reduce.
        Otherwise it is the reduce-scatter and all-gather.
        """
        is_hybrid = params.shard_group is not None and params.replicate_group is not None
        return is_hybrid and self._within_node != "flat" and self.mesh.is_intra_node[between_replicas]

    def may_round(self, params: ParameterGroup, between_replicas: bool = False) -> bool:
        """
        Returns whether one kind of the traffic of `params`, the parameters of one `fully_shard` call, can be
        compressed.

        The answer is no if there is no such traffic, or if torch does not let us replace its collective. HSDP's
        traffic inside one of several machines is compressed only if the option `within_node` asks for that.

        Args:
            between_replicas: Whether the question is about HSDP's all-reduce between replicas. If not, it is about the
                reduce-scatter and all-gather between shards.
        """
        exists = params.takes_all_reduce if between_replicas else params.shard_group is not None
        return exists and (self._intra_node is not None or not self._is_intra_node(params, between_replicas))

    def codec_for(self, params: ParameterGroup, hook: Codec | None, between_replicas: bool = False) -> Codec | None:
        """
        Returns the codec (a compressed format, such as int8) for the gradients of `params` in FSDP2's reduce-scatter
        or, with `between_replicas`, in HSDP's all-reduce.

        The result is normally `hook`, the codec that the user's `comm_hook` selects. For HSDP's traffic inside one of
        several machines, it is the codec that the option `within_node` names, unless that option is "flat". The result
        is `None`, and FSDP2's own collective is to send the gradients, if `hook` is `None` or this traffic is not to
        be compressed.
        """
        if hook is None or not self.may_round(params, between_replicas):
            return None
        return self._intra_node if self._is_intra_node(params, between_replicas) else hook

    def for_gradients(self, group: dist.ProcessGroup, codec: Codec, between_replicas: bool) -> PerTensorCollective:
        """
        Returns a new object whose methods average gradients over `group`, compressed by `codec`. Nothing is sent yet.
        `between_replicas` says whether the object is for HSDP's all-reduce, and not for FSDP2's reduce-scatter.
        """
        within_node = self._within_node if between_replicas else within_node_for_shards(self._within_node)
        return PerTensorCollective(self.mesh.transport(group), codec, self.stats.timing, within_node, self._policy)

    def for_weights(self, group: dist.ProcessGroup, codec: Codec) -> Collective:
        """
        Returns a new object that can all-gather weights over `group`, compressed by `codec`. Nothing is sent yet.
        """
        return make_collective(
            self.mesh.transport(group), codec, self.stats.timing, within_node_for_shards(self._within_node)
        )

    def count_plain(self, group: dist.ProcessGroup, amount: float, is_sent: bool, is_all_reduce: bool = False) -> None:
        """
        Adds `amount` bytes to the statistics' baseline, which is what this rank would have sent without compression.
        `group` is the process group of the FSDP2 collective that is being counted.

        Args:
            is_sent: Whether FSDP2's own collective did run, so that the bytes also count as sent.
            is_all_reduce: Whether the collective is an all-reduce. That affects the share that crosses between
                machines.
        """
        transport = self.mesh.transport(group)
        fraction = transport.all_reduce_fraction if is_all_reduce else transport.ring_fraction
        self.stats.count_plain(amount, fraction)
        if is_sent:
            transport.count(amount, fraction)

    def current_sync(self) -> tuple[GradientSync, Codec | None]:
        """
        Returns a pair: the record of the timing of this backward pass's gradient exchange, and the codec (a format
        such as int8) for the pass's gradients. The codec is `None` if the gradients are sent uncompressed.

        Each replaced reduce-scatter and all-reduce of FSDP2 calls it. The first call after the last record was closed
        starts a new record, and lets `comm_hook="auto"` choose its codec. That call may run collectives, so all ranks
        must make it.
        """
        if self._sync is None:
            if self._tuner:
                refuse_capture(self.device, "The auto hook")
            self._sync = GradientSync()
            self._sync.start = Timestamp(self.device)
            self.sampler.begin()
            run_overlapped(self.sampler.first_jobs())
            run_overlapped(self._tuner.begin(self._sync) if self._tuner else ())
        return self._sync, self._codecs.get(self._tuner.current if self._tuner else self._hook)

    def finish_sync(self) -> None:
        """
        Closes the record of the timing of an FSDP2 model's gradient exchange, and counts one step in the statistics.

        It is called at the end of every backward pass. It does nothing if no gradient was sent, or if the script has
        put off HSDP's all-reduce with `set_requires_all_reduce(False)`.
        """
        if self._sync is not None and not self.awaits_all_reduce:
            self._sync.end, self._sync = Timestamp(self.device), None
            self.sampler.finish()
            self.stats.end_step()
