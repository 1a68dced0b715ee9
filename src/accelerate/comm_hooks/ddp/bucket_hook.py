"""
Defines `BucketHook`, the communication hook that DDP calls with each bucket when a built-in hook is in use.

A *sync* is one backward pass that averages gradients. A *job* is a generator that yields each collective that it
starts. In each sync, a bucket goes through these stages:

1. `_begin_sync`, for the first bucket only, checks that the hook can run and resets the state of the last pass.
2. `_locate` finds where each parameter's gradient lies in the bucket.
3. `_show_to_listeners` lets the averager (the hook's algorithm) and any other registered listeners look at the
   gradients, or change them.
4. `_submit` hands the bucket's jobs to the `BucketPipeline`, which schedules them, and gives DDP a future.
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
from ..averaging.gradient_use import GradientUseTracker
from ..collectives.memory_order import memory_order
from ..config.engine_options import UNROUNDED
from ..config.settings import Settings
from ..runtime.agreement import require_agreement
from ..runtime.clock import Timestamp, refuse_capture
from ..runtime.digests import differs_between_ranks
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
    Runs a built-in hook on one DDP model. DDP calls this object with each bucket, and gets a future of the average.

    The compression itself is the work of `averager`. This class does what all hooks have in common, such as
    scheduling, gradient accumulation and statistics. All ranks must construct it together.

    The model is held by a weak reference. torch keeps a communication hook where Python's garbage collector cannot see
    it, so a strong reference would keep the model alive forever.

    Args:
        averaged: Maps each parameter that DDP averages to whether its gradient is sparse.
        stats: Collects the model's bytes, times and compression errors.
        notices: Shows messages to the user.
        loss_scale: Returns the accelerator's current loss scale.

    Attributes:
        is_lossy: Whether gradients are treated as possibly rounded: a hook is set, or the option `within_node` rounds
            the traffic within a machine.
        listeners: The objects that are shown each bucket before it is sent. Other code may append to this list.
        layouts: Caches where the parameters lie in each bucket, by the bucket's index. Clear this cache after changing
            a `ParameterSpec`.
        syncs: The number of backward passes so far that have averaged gradients.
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
        self._gradient_use = GradientUseTracker(self.specs.values() if self.is_lossy else ())
        self.gradients_are_bucket_views: bool = model.gradient_as_bucket_view
        # With `gradient_as_bucket_view`, the hook's result lands in `.grad` even for a parameter that no rank has
        # used.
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
            self._gradient_use,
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
        self._earlier = EarlierAverages(self._gradient_use, transport, self._device, len(self.specs))
        self.listeners: list[BucketListener] = [self.averager]
        self.layouts: dict[int, Layout] = {}
        self.syncs = 0
        self._has_rebuilt = False
        self._plain: PlainAllReduce | None = None

    def __call__(self, torch_bucket: dist.GradBucket) -> torch.futures.Future:
        """
        Starts to average one bucket, and returns a future of the bucket's averaged buffer. DDP calls this method.
        """
        buffer, is_first, is_last = torch_bucket.buffer(), torch_bucket.index() == 0, torch_bucket.is_last()
        if is_first:
            self._begin_sync()
        transport = self.averager.transport
        self._stats.count_plain(all_reduce_bytes(buffer, transport.size), transport.all_reduce_fraction)
        # In a pass without compression, only the first and the last bucket need the stages below.
        if self._plain is not None and not is_last:
            return self._plain(buffer)
        bucket = Bucket(buffer, self._locate(torch_bucket, buffer), is_first, is_last)
        self._show_to_listeners(bucket)
        return self._submit(bucket)

    def _begin_sync(self) -> None:
        """
        Prepares a backward pass that averages gradients. Called with the pass's first bucket.

        Raises if the hook cannot run in this pass. Otherwise resets the state of the last pass, decides whether this
        pass measures the compression error, and checks whether the training loop is accumulating on top of earlier
        averages. If the end of the pass will still read or write the buckets, their futures are held back until then.
        """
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
        """
        Returns where each parameter's gradient lies in `buffer`, the flat tensor of `torch_bucket`. The result is
        cached until DDP rebuilds its buckets.

        Raises `RuntimeError` if a parameter's dimensions have changed their order in memory, as with `channels_last`,
        while the bucket has the old order. Under `gradient_as_bucket_view` that is not checked.
        """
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
        """
        Calls `before_sending` on each of `self.listeners`, which may inspect or change the bucket's gradients. The
        first listener is the averager, the hook's algorithm.

        If a listener has subtracted values that must be added back, the buckets' futures are held back until the
        backward pass ends.

        At the first bucket, the averager may declare that this pass compresses nothing. The following buckets, except
        the last, then go straight to the backend's all-reduce, provided that the backend is gloo, that this pass does
        not measure the compression error, and that no gradient is reduce-scattered.
        """
        for listener in self.listeners:
            listener.before_sending(bucket, self._sync)
        # `_end_sync` adds back whatever a listener has subtracted, so DDP must not get the buckets before then.
        if self._sync.taken_out:
            self.pipeline.hold_buckets()
        if bucket.is_first and self._sync.is_plain and self.pipeline.threaded and not self._sampler.active:
            # DDP's own all-reduce cannot reduce-scatter.
            if all(spec.bounds is None for spec in self.specs.values()):
                self._plain = PlainAllReduce(self.group, self.averager.transport)

    def _submit(self, bucket: Bucket) -> torch.futures.Future:
        """
        Queues the work of averaging `bucket` on `self.pipeline`, which runs it while the backward pass goes on, and
        returns the future that DDP waits on.

        For the last bucket, also counts the backward pass, and has `_end_sync` run once all buckets are averaged.
        """
        ready = Timestamp(self._device)
        if bucket.is_first:
            self._sync.start = ready
        if bucket.is_last:
            self._last_bucket_ready = ready
            self.syncs += 1
            self._gradient_use.after_sync()
        return self.pipeline.submit(
            bucket.buffer, self._jobs(bucket), ready, self._end_sync if bucket.is_last else None
        )

    def _jobs(self, bucket: Bucket) -> Iterator[Job]:
        """
        Yields the jobs (generators of collectives) that average `bucket`. `BucketPipeline` iterates over this
        generator and runs the jobs.

        If the hook is lossy and every rank accumulates gradients without `no_sync`, the previous pass's averages are
        subtracted from the bucket first, so that they are not compressed twice. `_end_sync` adds them back.

        The first and the last bucket also carry the jobs that are needed once in each backward pass. Sparse and
        complex buckets are averaged without compression.
        """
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
        """
        Yields the jobs (generators of collectives) that must start before the first bucket of a backward pass. In
        them, the ranks agree on how to send each tensor in this pass. There may be none.

        If a codec in use does not keep zeros, the ranks first agree, in a blocking collective, on which gradients an
        autograd hook may be partly zeroing.
        """
        if self._masks is not None:
            self.policy.set_masked(self._masks.masked_keys())
        yield from self._sampler.first_jobs()
        yield from self.averager.begin(self._sync)

    def _last_jobs(self) -> Iterator[Job]:
        """
        Yields up to two jobs (generators of collectives) to run after the last bucket. They wait for collectives that
        were started earlier in this backward pass and that nothing has waited for.

        Those are the one-byte all-reduce that tells whether all ranks are accumulating gradients, and the uncompressed
        all-reduces of the buckets that went straight to the backend.
        """
        yield from self._earlier.last_jobs()
        if self._plain is not None:
            yield from self._plain.last_jobs()

    def _end_sync(self) -> None:
        """
        Ends a backward pass that averages gradients, once all its collectives have finished and before DDP gets the
        last bucket back.

        Lets the hook's algorithm update its state, and measures the compression error if this pass has sampled it.
        Under gradient accumulation, adds back the earlier averages that were subtracted before sending. Then records
        the waiting time and the step in the statistics.
        """
        self.averager.finish()
        self._sampler.finish(reports=not self._sync.joined)
        self._sync.add_back()
        self._sync.end = Timestamp(self._device)
        self._sync.waits.append((self._last_bucket_ready, self._sync.end))
        self._stats.add_wait(self._last_bucket_ready, self._sync.end, self._sync.start)
        self._stats.end_step()

    def _refuse_what_cannot_work(self, model: DistributedDataParallel) -> None:
        """
        Raises if the hook cannot run in this backward pass.

        That is so during a CUDA graph capture that the hook does not support, under
        `Join(divide_by_initial_world_size=False)`, and in the first pass if the ranks have loaded different hook
        states. For a hook that has state, that last check is a blocking collective.
        """
        if self.pipeline.threaded:
            refuse_capture(self._device, f"The {self._name} hook on gloo")
        elif not self.averager.can_be_captured:
            refuse_capture(self._device, f"The {self._name} hook")
        if averages_over_active_ranks(model):
            raise RuntimeError(
                "Communication hooks divide by the initial world size. Join with `divide_by_initial_world_size=True`."
            )
        if not self.syncs and self.averager.has_state:
            self._require_same_state()

    def _require_same_state(self) -> None:
        """
        Raises on every rank if the ranks have loaded different hook states, and so would start different collectives.

        Every rank must call this method, and it blocks. Each rank has a short text, `state_summary`, on the part of
        its state that decides the collectives. The ranks compare a checksum of that text first, and exchange the full
        texts only for the error message.
        """
        summary = self.averager.state_summary
        code = torch.full((1,), zlib.crc32(summary.encode()), dtype=torch.int64, device=self._device)
        if differs_between_ranks(code, Transport(self.group, device=self._device)).item():
            message = (
                f"The ranks have resumed the {self._name} hook differently. {{}}. Load the same checkpoint on each."
            )
            require_agreement(lambda: summary, lambda *_: f"it {summary}", self.group, self._device, message)

    def _follow_layouts(self) -> None:
        """
        Records the new order of dimensions of each parameter whose memory layout has changed since
        `accelerator.prepare`, such as to `channels_last`, and lets the hook's algorithm rearrange its state for that
        parameter.

        Called once, after DDP has rebuilt its buckets, because the new buckets follow the parameters' current strides.
        A gradient whose order has changed is all-reduced from then on, even if it was to be reduce-scattered.
        """
        for parameter, spec in self.specs.items():
            if (before := spec.order) != memory_order(parameter):
                spec.order, spec.bounds = memory_order(parameter), None
                self.averager.reorder(spec, before)
                self.layouts.clear()

    def close(self) -> None:
        """
        Shuts the hook down: stops any worker thread, removes the autograd hooks that track the gradients, and calls
        `close` on each of `self.listeners`, which include the hook's algorithm.
        """
        self.pipeline.close()
        self._gradient_use.close()
        self._masks = None
        for listener in self.listeners:
            listener.close()
