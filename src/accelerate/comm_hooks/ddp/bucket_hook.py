"""
Takes each of DDP's buckets to an averager. This is the function that DDP calls as its communication hook.

A bucket goes through these stages:

1. `_begin_sync`, for the first bucket only, checks that the hook can run and resets the state of the last pass.
2. `_locate` finds where each parameter's gradient lies in the bucket.
3. `_show_to_listeners` lets the averager and the features look at the gradients, or change them.
4. `_submit` hands the bucket's jobs to the pipeline, and gives DDP a future.
5. `_jobs` yields the jobs that average the bucket. The pipeline runs them while the backward pass goes on.
6. `_end_sync`, after the last bucket's jobs, commits the hook's state and counts the step.

Stages 1 to 4 run on the thread of the backward pass. On gloo, stages 5 and 6 run on a worker thread.
"""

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
from ..averaging.codec_policy import CodecPolicy
from ..averaging.error_sample import ErrorSampler
from ..averaging.exclusion import Exclusion
from ..averaging.loop import LoopWatch
from ..collectives.memory_order import memory_order
from ..config.engine_options import UNROUNDED
from ..config.settings import Settings
from ..runtime.agreement import require_agreement
from ..runtime.clock import Timestamp, refuse_capture
from ..runtime.digests import differ
from ..runtime.executor import Job
from ..runtime.notices import Notices
from ..runtime.stats import Stats
from ..runtime.topology import Topology
from ..runtime.torch_internals import averages_over_active_ranks, has_joined, has_rebuilt_buckets, is_in_join
from ..runtime.transport import Transport, all_reduce_bytes
from .earlier_averages import EarlierAverages
from .masks import MaskWatch
from .parameters import make_specs, names_of
from .pipeline import BucketPipeline
from .plain import PlainAllReduce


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
        self.policy = policy = CodecPolicy({spec.index: names[p][0] for p, spec in self.specs.items()}, notices)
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
            policy,
            loss_scale,
        )
        self.averager = make_averager(settings.built_in, context)
        self._name = settings.name if settings.has_hook else "exact"
        self.pipeline = BucketPipeline(self._name, transport, devices)
        self._sampler = ErrorSampler(stats, self._device, self.is_lossy, policy, transport)
        self._masks = (
            MaskWatch(self.specs.values(), self.group, transport, self._device) if policy.loses_zeros else None
        )
        self._earlier = EarlierAverages(self._loop, transport, self._device, len(self.specs))
        self.listeners: list[BucketListener] = [self.averager]
        self.layouts: dict[int, Layout] = {}
        self.syncs = 0
        self._has_rebuilt = False
        self._plain: PlainAllReduce | None = None

    def __call__(self, torch_bucket: dist.GradBucket) -> torch.futures.Future:
        buffer, is_first, is_last = torch_bucket.buffer(), torch_bucket.index() == 0, torch_bucket.is_last()
        if is_first:
            self._begin_sync()
        transport = self.averager.transport
        self._stats.count_plain(all_reduce_bytes(buffer, transport.size), transport.all_reduce_fraction)
        if self._plain is not None and not is_last:
            return self._plain(buffer)
        bucket = Bucket(buffer, self._locate(torch_bucket, buffer), is_first, is_last)
        self._show_to_listeners(bucket)
        return self._submit(bucket)

    def _begin_sync(self) -> None:
        model = self._model()
        assert model is not None
        self._refuse_what_cannot_work(model)
        if has_rebuilt_buckets(model) and not self._has_rebuilt:
            self._has_rebuilt = True
            self._follow_layouts()
        self._sync, self._plain = GradientSync(is_in_join(model), has_joined(model)), None
        self._sampler.begin()
        self.pipeline.begin()
        accumulates = self._earlier.begin(self._sync, self.is_lossy)
        # In each of these cases `_end_sync` still reads or writes the buckets, so DDP must not get them earlier.
        if accumulates or self.averager.defers_results or self._sampler.active:
            self.pipeline.hold_buckets()

    def _locate(self, torch_bucket: dist.GradBucket, buffer: Tensor) -> Layout:
        """Returns the bucket's layout, which is kept until DDP rebuilds its buckets."""
        layout = self.layouts.get(index := torch_bucket.index())
        # Asking DDP for the parameters is slow, and they cannot change while the buffer stays the same tensor.
        if layout is None or layout.last_buffer() is not buffer:
            specs = [self.specs[parameter] for parameter in torch_bucket.parameters()]
            if layout is None or layout.specs != specs:
                layout = self.layouts[index] = Layout(specs)
            layout.last_buffer = weakref.ref(buffer)
        if not self.gradients_are_bucket_views and not layout.is_current():
            raise RuntimeError(
                "A parameter's memory layout has changed since `prepare`, as with `.to(memory_format=...)`. DDP would "
                "scramble its gradient, with or without a hook or a sharded optimizer. Change it before `prepare`."
            )
        return layout

    def _show_to_listeners(self, bucket: Bucket) -> None:
        for listener in self.listeners:
            listener.before_sending(bucket, self._sync)
        if self._sync.taken_out:
            self.pipeline.hold_buckets()
        if bucket.is_first and self._sync.is_plain and self.pipeline.threaded and not self._sampler.active:
            # DDP's own all-reduce cannot reduce-scatter.
            if all(spec.bounds is None for spec in self.specs.values()):
                self._plain = PlainAllReduce(self.group, self.averager.transport)

    def _submit(self, bucket: Bucket) -> torch.futures.Future:
        ready = Timestamp(self._device)
        if bucket.is_first:
            self._sync.start = ready
        if bucket.is_last:
            self._last_bucket_ready = ready
            self.syncs += 1
            self._loop.after_sync()
        return self.pipeline.submit(
            bucket.buffer, self._jobs(bucket), ready, self._end_sync if bucket.is_last else None
        )

    def _jobs(self, bucket: Bucket) -> Iterator[Job]:
        if bucket.is_first:
            yield from self._first_jobs()
        self._earlier.take_out(bucket, self._sync)
        if bucket.buffer.is_sparse or bucket.layout.is_complex:
            yield self.averager.reduce_exactly(bucket.buffer)
        elif bucket.layout.slices:
            if self._sampler.active:
                yield self._sampler.sample(self.averager.transport, bucket.buffer, bucket.layout.segments)
            yield from self.averager.reduce(bucket)
        if bucket.is_last:
            yield from self._last_jobs()

    def _first_jobs(self) -> Iterator[Job]:
        """Yields the jobs in which the ranks agree on how to send each tensor in this backward pass."""
        if self._masks is not None:
            self.policy.set_masked(self._masks.masked_keys())
        yield from self._sampler.first_jobs()
        yield from self.averager.begin(self._sync)

    def _last_jobs(self) -> Iterator[Job]:
        """Yields the jobs that wait for collectives which no bucket's job has waited for."""
        yield from self._earlier.last_jobs()
        if self._plain is not None:
            yield from self._plain.last_jobs()

    def _end_sync(self) -> None:
        self.averager.finish()
        self._sampler.finish(reports=not self._sync.joined)
        self._sync.add_back()
        self._sync.end = Timestamp(self._device)
        self._sync.waits.append((self._last_bucket_ready, self._sync.end))
        self._stats.add_wait(self._last_bucket_ready, self._sync.end, self._sync.start)
        self._stats.end_step()

    def _refuse_what_cannot_work(self, model: DistributedDataParallel) -> None:
        if self.pipeline.threaded:
            refuse_capture(self._device, f"The {self._name} hook on gloo")
        elif not self.averager.can_be_captured:
            refuse_capture(self._device, f"The {self._name} hook")
        if averages_over_active_ranks(model):
            raise RuntimeError(
                "Communication hooks divide by the initial world size. Join with `divide_by_initial_world_size=True`."
            )
        if not self.syncs and self.averager.has_state:
            self._require_same_stage()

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

    def close(self) -> None:
        self.pipeline.close()
        self._loop.close()
        self._masks = None
        for listener in self.listeners:
            listener.close()
