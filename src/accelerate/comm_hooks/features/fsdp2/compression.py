"""What the parameter groups of one FSDP2 model share: codecs, the choice of `auto`, and the statistics."""

import torch
import torch.distributed as dist

from ...averaging.base import GradientSync
from ...averaging.codec_policy import CodecPolicy, PerTensorCollective
from ...averaging.error_sample import ErrorSampler
from ...codecs.base import Codec
from ...collectives.base import Collective
from ...collectives.selection import for_shards, intra_node_codec, make_collective, runs_hierarchically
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
    The codecs of one FSDP2 model, and the backward pass that is under way. All ranks of `mesh` must construct it.

    FSDP2 never waits for a reduce-scatter's handle, so each collective runs to its end on the calling thread. On a GPU
    that only queues it on FSDP2's side stream, where it overlaps with compute as FSDP2's own would.

    Attributes:
        remark: A sentence for the start-up line, or nothing.
        awaits_all_reduce: Whether the script has put off HSDP's all-reduce. The sync then lasts until that has run.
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
        # Now, rather than in the middle of a backward pass that `auto` may be timing.
        codecs = filter(None, (*self._codecs.values(), self.weight_codec, self._intra_node))
        self.remark = max((codec.load_kernels(device) for codec in codecs), default="")
        for codec in self._codecs.values():
            policy.note_codec(codec)
        self.sampler = ErrorSampler(stats, device, settings.has_hook, policy, mesh)
        self._sync: GradientSync | None = None
        self.awaits_all_reduce = False

    def connect(self, params: ParameterGroup) -> None:
        """Has the backend set up what the collectives of `params` will need."""
        for codec in self._codecs.values():
            for group, between_replicas in ((params.shard_group, False), (params.replicate_group, True)):
                if group is not None and (own := self.codec_for(params, codec, between_replicas)):
                    self.for_gradients(group, own, between_replicas).connect()
        if self.weight_codec and params.shard_group is not None and self.may_round(params):
            self.for_weights(params.shard_group, self.weight_codec).connect()

    def _is_intra_node(self, params: ParameterGroup, between_replicas: bool) -> bool:
        is_hybrid = params.shard_group is not None and params.replicate_group is not None
        return is_hybrid and self._within_node != "flat" and self.mesh.is_intra_node[between_replicas]

    def may_round(self, params: ParameterGroup, between_replicas: bool = False) -> bool:
        """Whether to compress the traffic between shards or between replicas. Within a machine, `within_node` says."""
        exists = params.takes_all_reduce if between_replicas else params.shard_group is not None
        return exists and (self._intra_node is not None or not self._is_intra_node(params, between_replicas))

    def codec_for(self, params: ParameterGroup, hook: Codec | None, between_replicas: bool = False) -> Codec | None:
        """The codec of that traffic's gradients under `hook`, unless FSDP2 is to send them itself."""
        if hook is None or not self.may_round(params, between_replicas):
            return None
        return self._intra_node if self._is_intra_node(params, between_replicas) else hook

    def for_gradients(self, group: dist.ProcessGroup, codec: Codec, between_replicas: bool) -> PerTensorCollective:
        within_node = self._within_node if between_replicas else for_shards(self._within_node)
        return PerTensorCollective(self.mesh.transport(group), codec, self.stats.timing, within_node, self._policy)

    def for_weights(self, group: dist.ProcessGroup, codec: Codec) -> Collective:
        return make_collective(self.mesh.transport(group), codec, self.stats.timing, for_shards(self._within_node))

    def count_plain(self, group: dist.ProcessGroup, amount: float, is_sent: bool, is_all_reduce: bool = False) -> None:
        """Counts the bytes that plain FSDP2 sends. With `is_sent`, they did travel that way."""
        transport = self.mesh.transport(group)
        fraction = transport.all_reduce_fraction if is_all_reduce else transport.ring_fraction
        self.stats.count_plain(amount, fraction)
        if is_sent:
            transport.count(amount, fraction)

    def join_sync(self) -> tuple[GradientSync, Codec | None]:
        """This backward pass, and the codec of the hook if it has one."""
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
        """Called at the end of every backward pass, also of one that sent no gradient."""
        if self._sync is not None and not self.awaits_all_reduce:
            self._sync.end, self._sync = Timestamp(self.device), None
            self.sampler.finish()
            self.stats.end_step()
