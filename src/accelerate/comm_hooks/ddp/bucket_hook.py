"""Takes DDP's buckets to an averager."""

import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..averaging.base import BucketListener, Context, GradientSync
from ..averaging.bucket import Bucket, Layout
from ..averaging.codec import make_averager
from ..averaging.error_sample import ErrorSampler
from ..averaging.exclusion import Exclusion
from ..averaging.loop import LoopWatch
from ..averaging.routes import Routes
from ..averaging.starvation import StarvationWatch
from ..collectives.memory_order import memory_order
from ..config.engine_options import UNROUNDED
from ..config.settings import Settings
from ..runtime.agreement import require_agreement
from ..runtime.clock import Timestamp, refuse_capture
from ..runtime.digests import differ
from ..runtime.executor import Job, Works
from ..runtime.notices import Notices
from ..runtime.stats import Stats
from ..runtime.topology import Topology
from ..runtime.torch_internals import averages_over_active_ranks, has_joined, has_rebuilt_buckets, is_in_join
from ..runtime.transport import Transport, all_reduce_bytes
from .earlier_averages import EarlierAverages
from .masks import MaskWatch
from .parameters import make_specs, names_of
from .pipeline import BucketPipeline


class BucketHook:
    """
    A built-in hook on one DDP model, which calls it with each bucket.

    It holds the model only weakly: torch keeps the hook where the garbage collector cannot see it.

    Args:
        averaged: The parameters that DDP averages, each with whether its gradient is sparse.

    Attributes:
        listeners: Each sees every bucket before it is sent. A feature may add its own.
        layouts: By the index of each bucket. Clear it after changing a spec.
        syncs: Counts the synchronised backward passes.
    """

    def __init__(
        self,
        model: DistributedDataParallel,
        averaged: Mapping[Tensor, bool],
        settings: Settings,
        stats: Stats,
        notices: Notices,
        loss_scale: Callable[[], float],
    ) -> None:
        assert settings.built_in is not None
        options = settings.all_options
        devices = list(dict.fromkeys(parameter.device for parameter in averaged))
        self._model, self._device, self._stats = weakref.ref(model), devices[0], stats
        self.group: dist.ProcessGroup = options.get("process_group") or model.process_group
        self.topology = Topology.discover(self.group, self._device)
        self.exclusion = Exclusion(options["exclude"])
        self.specs = make_specs(names := names_of(model), averaged, self.exclusion)
        self.routes = routes = Routes({spec.index: names[p][0] for p, spec in self.specs.items()}, notices)
        self.is_lossy = settings.has_hook or options["within_node"] not in UNROUNDED
        self._loop = LoopWatch(self.specs.values() if self.is_lossy else ())
        self.gradients_are_bucket_views: bool = model.gradient_as_bucket_view
        # With bucket views DDP keeps every result, so it does not matter which parameters were used.
        skips_unused = (model.find_unused_parameters or model.static_graph) and not model.gradient_as_bucket_view
        transport = Transport(self.group, self.topology, stats.count_bytes, self._device, private_if_gloo=True)
        context = Context(
            self.group,
            transport,
            self._device,
            stats,
            options,
            str(settings.wrapper),
            self.specs,
            skips_unused,
            self._loop,
            routes,
            loss_scale,
        )
        self.averager = make_averager(settings.built_in, context)
        self._name = settings.name if settings.has_hook else "exact"
        self.pipeline = BucketPipeline(self._name, transport, devices)
        starvation = StarvationWatch(routes, transport, self._device) if routes.can_starve else None
        self._sampler = ErrorSampler(stats, self._device, self.is_lossy, starvation)
        self._masks = (
            MaskWatch(self.specs.values(), self.group, transport, self._device) if routes.loses_zeros else None
        )
        self._earlier = EarlierAverages(self._loop, transport, self._device, len(self.specs))
        self.listeners: list[BucketListener] = [self.averager]
        self.layouts: dict[int, Layout] = {}
        self.syncs = 0
        self._has_rebuilt = self._goes_directly = False

    def __call__(self, torch_bucket: dist.GradBucket) -> torch.futures.Future:
        is_first, is_last = torch_bucket.index() == 0, torch_bucket.is_last()
        if is_first:
            self._begin()
        elif self._goes_directly and not is_last:
            return self._all_reduce(torch_bucket.buffer())
        bucket = Bucket(torch_bucket.buffer(), self._layout(torch_bucket), is_first, is_last)
        if not self.gradients_are_bucket_views and not bucket.layout.is_current():
            raise RuntimeError(
                "A parameter's memory layout has changed since `prepare`, as with `.to(memory_format=...)`. DDP would "
                "scramble its gradient, with or without a hook or a sharded optimizer. Change it before `prepare`."
            )
        for listener in self.listeners:
            listener.before_sending(bucket, self._sync)
        if self._sync.taken_out:
            self.pipeline.hold_buckets()
        if is_first:
            is_busy = self._sampler.active or self._shards_gradients()
            self._goes_directly = self._sync.is_plain and self.pipeline.threaded and not is_busy
        ready = Timestamp(self._device)
        plain = all_reduce_bytes(bucket.buffer, self.group.size())
        self._stats.count_plain(plain, self.averager.transport.all_reduce_fraction)
        if is_first:
            self._sync.start = ready
        if is_last:
            self._last_bucket = ready
            self.syncs += 1
            self._loop.after_sync()
        return self.pipeline.submit(bucket.buffer, self._jobs(bucket), ready, self._finish if is_last else None)

    def _all_reduce(self, buffer: Tensor) -> torch.futures.Future:
        """Averages as DDP itself would. gloo's buckets are small, and the way through the pipeline would add up."""
        transport, amount = self.averager.transport, all_reduce_bytes(buffer, self.group.size())
        self._stats.count_plain(amount, transport.all_reduce_fraction)
        transport.count(amount, transport.all_reduce_fraction)
        self._direct.append(work := self.group.allreduce([buffer.div_(transport.size)]))
        return work.get_future().then(lambda future: future.value()[0])

    def _shards_gradients(self) -> bool:
        return any(spec.bounds is not None for spec in self.specs.values())

    def _begin(self) -> None:
        model = self._model()
        assert model is not None
        if self.pipeline.threaded or not self.averager.can_be_captured:
            refuse_capture(self._device, f"The {self._name} hook{' on gloo' * self.pipeline.threaded}")
        if averages_over_active_ranks(model):
            raise RuntimeError(
                "Communication hooks divide by the initial world size. Join with `divide_by_initial_world_size=True`."
            )
        # Sharded gradients are guarded when the backward pass ends, where DDP would not have written them yet.
        if getattr(model, "require_manual_backward_finalization", False) and self._shards_gradients():
            raise RuntimeError("With `shard_gradients`, turn `require_manual_backward_finalization` off.")
        if not self.syncs and self.averager.has_state:
            self._require_same_stage()
        if has_rebuilt_buckets(model) and not self._has_rebuilt:
            self._has_rebuilt = True
            self._follow_layouts()
        self._sync = GradientSync(is_in_join(model), has_joined(model))
        self._direct = Works()
        self._sampler.begin()
        self.pipeline.begin()
        accumulates = self._earlier.begin(self._sync, self.is_lossy)
        if accumulates or self.averager.defers_results or self._sampler.active:
            self.pipeline.hold_buckets()

    def _require_same_stage(self) -> None:
        """Raises on every rank if they have loaded different checkpoints, and so would start different collectives."""
        stage = self.averager.stage
        code = torch.full((1,), zlib.crc32(stage.encode()), dtype=torch.int64, device=self._device)
        if differ(code, Transport(self.group, device=self._device)).item():
            message = (
                f"The ranks have resumed the {self._name} hook differently. {{}}. Load the same checkpoint on each."
            )
            require_agreement(lambda: stage, lambda *_: f"it {stage}", self.group, self._device, message)

    def _follow_layouts(self) -> None:
        """DDP lays out its rebuilt buckets as the parameters are now. A gradient whose order changes stays whole."""
        for parameter, spec in self.specs.items():
            if (before := spec.order) != memory_order(parameter):
                spec.order, spec.bounds = memory_order(parameter), None
                self.averager.reorder(spec, before)
                self.layouts.clear()

    def _layout(self, torch_bucket: dist.GradBucket) -> Layout:
        """The bucket's layout, which is kept until DDP rebuilds its buckets."""
        parameters, index = torch_bucket.parameters(), torch_bucket.index()
        if index not in self.layouts or self.layouts[index].identities != list(map(id, parameters)):
            self.layouts[index] = Layout([self.specs[parameter] for parameter in parameters])
        return self.layouts[index]

    def _jobs(self, bucket: Bucket) -> Iterator[Job]:
        if bucket.is_first:
            if self._masks is not None:
                self.routes.set_masked(self._masks.masked_keys())
            yield from self._sampler.first_jobs()
            yield from self.averager.begin(self._sync)
        self._earlier.take_out(bucket, self._sync)
        if bucket.buffer.is_sparse or bucket.layout.specs[0].parameter.is_complex():
            yield self.averager.reduce_exactly(bucket.buffer)
        elif bucket.layout.slices:
            yield from self._sampler.sample(self.averager.transport, bucket.buffer, bucket.layout.segments)
            yield from self.averager.reduce(bucket)
        if bucket.is_last:
            yield from self._earlier.last_jobs()
        if bucket.is_last and self._direct:
            yield iter([self._direct])

    def _finish(self) -> None:
        self.averager.finish()
        self._sampler.finish(reports=not self._sync.joined)
        self._sync.add_back()
        self._sync.end = Timestamp(self._device)
        self._sync.waits.append((self._last_bucket, self._sync.end))
        self._stats.add_wait(self._last_bucket, self._sync.end, self._sync.start)
        self._stats.end_step()

    def close(self) -> None:
        self.pipeline.close()
        self._loop.close()
        self._masks = None
        for listener in self.listeners:
            listener.close()
