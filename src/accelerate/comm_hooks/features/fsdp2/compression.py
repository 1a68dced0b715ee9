"""What the parameter groups of one FSDP2 model share: transports, codecs, the choice of `auto`, and the statistics."""

import torch
import torch.distributed as dist

from ...averaging.base import GradientSync
from ...averaging.error_sample import ErrorSampler
from ...averaging.routes import RoutedCollective, Routes
from ...averaging.starvation import StarvationWatch
from ...codecs.base import Codec
from ...collectives.base import Collective
from ...collectives.selection import for_shards, intra_node_codec, make_collective, runs_hierarchically
from ...config.settings import Settings
from ...config.table import HOOKS, NO_HOOK
from ...runtime.clock import Timestamp, refuse_capture
from ...runtime.executor import run_overlapped
from ...runtime.topology import Topology
from ...runtime.transport import Transport
from ...stats import Stats
from ..auto.tuner import AutoTuner
from ..quantization.codecs import Int8Codec
from .rounding import WeightRounding


class Compression:
    """
    The codecs and transports of one FSDP2 model, and the backward pass that is under way.

    FSDP2 never waits for a reduce-scatter's handle, so each collective runs to its end on the calling thread. On a GPU
    that only queues it on FSDP2's side stream, where it overlaps with compute as FSDP2's own would.

    Args:
        group: The largest group that any parameter group is sharded over. All its ranks must construct this.

    Attributes:
        remark: A sentence for the start-up line, or nothing.
    """

    def __init__(
        self, settings: Settings, group: dist.ProcessGroup, device: torch.device, stats: Stats, routes: Routes
    ) -> None:
        self._routes = routes
        self.device = device
        self.stats = stats
        self._within_node = within_node = for_shards(settings.option("within_node"))
        self._transports: dict[dist.ProcessGroup, Transport] = {}
        options, transport = settings.all_options, self.transport(group)
        self.topology = transport.topology
        self._tuner = AutoTuner(options, transport, self.stats, device) if settings.hook == "auto" else None
        self._hook = settings.name
        names, seed = self._tuner.candidates if self._tuner else [settings.name], options.get("random_seed", 0)
        self._codecs: dict[str, Codec] = {n: HOOKS[n].load().seeded(seed) for n in names if n != NO_HOOK.name}
        self.weight_codec = Int8Codec(seed) if settings.compressing_options else None
        self.rounding = WeightRounding()
        intra = intra_node_codec(within_node) if runs_hierarchically(self.topology, within_node) else None
        # Now, rather than in the middle of a backward pass that `auto` may be timing.
        remarks = [codec.load_kernels(device) for codec in (*self._codecs.values(), self.weight_codec, intra) if codec]
        self.remark = max(remarks, default="")
        for codec in filter(None, (*self._codecs.values(), self.weight_codec)):
            self.collective(group, codec).connect()
        can_starve = any(codec.can_starve for codec in self._codecs.values())
        starvation = StarvationWatch(routes, transport, device) if can_starve else None
        self.sampler = ErrorSampler(self.stats, device, settings.has_hook, starvation)
        self._sync: GradientSync | None = None

    def transport(self, group: dist.ProcessGroup) -> Transport:
        """All ranks of `group` must make the first call together."""
        if group not in self._transports:
            topology = Topology.discover(group, self.device)
            self._transports[group] = Transport(group, topology, self.stats.count_bytes, self.device)
        return self._transports[group]

    def for_gradients(self, group: dist.ProcessGroup, codec: Codec) -> RoutedCollective:
        return RoutedCollective(self.transport(group), codec, self.stats.timing, self._within_node, self._routes)

    def collective(self, group: dist.ProcessGroup, codec: Codec) -> Collective:
        return make_collective(self.transport(group), codec, self.stats.timing, self._within_node)

    def count_plain(self, group: dist.ProcessGroup, amount: float, is_sent: bool) -> None:
        """Counts the bytes that plain FSDP2 sends round a ring. With `is_sent`, they did travel that way."""
        transport = self.transport(group)
        self.stats.count_plain(amount, transport.ring_fraction)
        if is_sent:
            transport.count(amount, transport.ring_fraction)

    def join_sync(self) -> tuple[GradientSync, Codec | None]:
        """This backward pass, and the codec of its gradients unless FSDP2 is to send them itself."""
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
        if self._sync is not None:
            self._sync.end, self._sync = Timestamp(self.device), None
            self.sampler.finish()
            self.stats.end_step()
