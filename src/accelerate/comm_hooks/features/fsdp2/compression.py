"""Holds what all parameter groups of one FSDP2 model share: the codecs, the choice of `auto`, and the statistics."""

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
    Chooses the codec for each collective of one FSDP2 model, and tracks the backward pass that is under way.

    All ranks of `mesh` must construct it together.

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
        Sets up, before training starts, the connections that the compressed collectives of `params` will need.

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
        Returns whether the option `within_node`, and not the hook, chooses the codec for this traffic.

        That is so under HSDP on several machines, if the traffic stays inside a machine and `within_node` is not
        "flat".
        """
        is_hybrid = params.shard_group is not None and params.replicate_group is not None
        return is_hybrid and self._within_node != "flat" and self.mesh.is_intra_node[between_replicas]

    def may_round(self, params: ParameterGroup, between_replicas: bool = False) -> bool:
        """
        Returns whether one kind of the parameter group's traffic can be compressed.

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
        Returns the codec for the group's gradients in the reduce-scatter or, with `between_replicas`, in the
        all-reduce.

        The result is normally `hook`, the hook's codec. For HSDP's traffic inside a machine, it is the codec that
        `within_node` names. It is `None` if FSDP2's own collective is to send the gradients exactly.
        """
        if hook is None or not self.may_round(params, between_replicas):
            return None
        return self._intra_node if self._is_intra_node(params, between_replicas) else hook

    def for_gradients(self, group: dist.ProcessGroup, codec: Codec, between_replicas: bool) -> PerTensorCollective:
        """Returns a new collective that averages gradients over `group` with `codec`."""
        within_node = self._within_node if between_replicas else within_node_for_shards(self._within_node)
        return PerTensorCollective(self.mesh.transport(group), codec, self.stats.timing, within_node, self._policy)

    def for_weights(self, group: dist.ProcessGroup, codec: Codec) -> Collective:
        """Returns a new collective that all-gathers weights over `group` with `codec`."""
        return make_collective(
            self.mesh.transport(group), codec, self.stats.timing, within_node_for_shards(self._within_node)
        )

    def count_plain(self, group: dist.ProcessGroup, amount: float, is_sent: bool, is_all_reduce: bool = False) -> None:
        """
        Adds `amount` to the bytes that FSDP2 would have sent without compression, which the statistics compare with.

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
        Returns the record of this backward pass's gradient exchange, and the hook's codec, which may be `None`.

        Every reduction calls it. The first call of a backward pass starts the record, and lets `auto` choose its
        codec. That call may run collectives, so all ranks must make it.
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
        Ends the record that `current_sync` started, and counts one step in the statistics.

        It is called at the end of every backward pass. It does nothing if no gradient was sent, or if HSDP's
        all-reduce has been put off.
        """
        if self._sync is not None and not self.awaits_all_reduce:
            self._sync.end, self._sync = Timestamp(self.device), None
            self.sampler.finish()
            self.stats.end_step()
