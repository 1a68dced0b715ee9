"""Takes DDP's buckets to a reducer."""

import weakref
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ...collectives.memory_order import memory_order
from ...config.settings import Settings
from ...reducers.base import Context, Exchange
from ...reducers.bucket import Bucket, Layout, ParameterSpec
from ...reducers.codec import make_reducer
from ...reducers.hook_state import HookState
from ...runtime.clock import Timestamp
from ...runtime.executor import Job
from ...runtime.gloo import private_if_gloo
from ...runtime.topology import Topology
from ...runtime.torch_internals import averages_over_active_ranks, has_joined, has_rebuilt_buckets, is_in_join
from ...runtime.transport import Transport, all_reduce_bytes
from ..base import ResumableStrategy
from ..error_sample import ErrorSampler
from ..exclusion import Exclusion
from .accumulation import UsedParameters
from .gradient_use import GradientUse
from .parameters import make_specs
from .partial_gradients import PartialGradients
from .pipeline import BucketPipeline


class DDPStrategy(ResumableStrategy):
    """
    The communication hook of one DDP model, which calls it with each bucket.

    It holds the model only weakly: torch keeps the hook where the garbage collector cannot see it.

    Args:
        averaged: The parameters that DDP averages, each with whether its gradient is sparse.
    """

    def __init__(self, model: DistributedDataParallel, averaged: Mapping[Tensor, bool], settings: Settings) -> None:
        assert settings.built_in is not None
        options = settings.all_options
        devices = list(dict.fromkeys(parameter.device for parameter in averaged))
        super().__init__(settings, devices[0], options.get("process_group") or model.process_group)
        self._model = weakref.ref(model)
        self.exclusion = Exclusion(options.get("exclude", ()))
        self.specs = make_specs(model, averaged, self.exclusion)
        self.loss_scale: Callable[[], float] = lambda: 1.0
        self.topology = Topology.discover(self.group, self.device)

        transport = Transport(private_if_gloo(self.group, self.device), self.topology, self.stats.count_bytes)
        context = Context(self.group, transport, self.device, self.stats, options, str(settings.wrapper))
        self.reducer = make_reducer(settings.built_in, context)
        name = settings.name if settings.has_hook else "sharded optimizer's"
        self.pipeline = BucketPipeline(name, transport, devices, threaded=transport.group is not self.group)
        self._in_buckets = model.gradient_as_bucket_view
        self.partial = PartialGradients(self.group, self._in_buckets)
        self.use = GradientUse(self.specs.values(), self.reducer.settle) if self.reducer.feeds_back else None
        lossy = settings.has_hook or settings.rounds_within_node
        self._sampler = ErrorSampler(self.stats, self.device, enabled=lossy)
        # With bucket views DDP keeps every result, so it does not matter which parameters were used.
        skips_unused = (model.find_unused_parameters or model.static_graph) and not model.gradient_as_bucket_view
        self._used = UsedParameters(self.specs.values() if skips_unused and self.reducer.tracks_unused else ())
        self._layouts: dict[int, Layout] = {}
        self._requested: set[ParameterSpec] = set()
        self._has_rebuilt = False

    @property
    def has_state(self) -> bool:
        return self.reducer.has_state

    @property
    def has_run(self) -> bool:
        return self.partial.exchanges > 0

    def request_shards(self, parameter: Tensor, bounds: tuple[int, ...] | None) -> None:
        """
        Asks for a gradient to be reduce-scattered at `bounds`, or with `None` to be whole on every rank. If two
        optimizers ask for different things, it stays whole.
        """
        spec = self.specs[parameter]
        conflicts = spec in self._requested and spec.bounds != bounds or spec.order != memory_order(parameter)
        self._requested.add(spec)
        shardable = self.reducer.scatters and not (spec.sparse or parameter.is_complex())
        spec.bounds = bounds if shardable and not conflicts else None
        self._layouts.clear()
        if spec.bounds is not None:
            self.partial.watch(spec)

    def __call__(self, torch_bucket: dist.GradBucket) -> torch.futures.Future:
        first, last = torch_bucket.index() == 0, torch_bucket.is_last()
        now = self._begin() if first else Timestamp(self.device)
        buffer, layout = torch_bucket.buffer(), self._layout(torch_bucket)
        if not self._in_buckets and any(memory_order(spec.parameter) != spec.order for spec in layout.spans):
            raise RuntimeError(
                "A parameter's memory layout has changed since `prepare`, as with `.to(memory_format=...)`. DDP would "
                "scramble its gradient, with or without a hook or a sharded optimizer. Change it before `prepare`."
            )
        bucket = Bucket(buffer, layout, self._used.unused_in(layout))
        if self.partial.restore_in(bucket):
            now = Timestamp(self.device)
        self.stats.count_plain(all_reduce_bytes(buffer, self.world_size), self.reducer.transport.ring_share)
        if last:
            self._last_bucket = now
            self._used.reset()
            self.partial.guard_after_backward()
            if self.use is not None and not self._exchange.joined:
                self.use.after_exchange(self.loss_scale, lambda: self.reducer.has_committed)
        return self.pipeline.submit(buffer, self._jobs(bucket, first), now, self._finish if last else None)

    def _begin(self) -> Timestamp:
        model = self._model()
        assert model is not None
        if is_in_join(model) and self.partial.in_use:
            raise RuntimeError("A rank that has joined never steps its slices. Do not join with a sharded optimizer.")
        if averages_over_active_ranks(model):
            raise RuntimeError(
                "Communication hooks divide by the initial world size. Join with `divide_by_initial_world_size=True`."
            )
        if has_rebuilt_buckets(model) and not self._has_rebuilt:
            self._has_rebuilt = True
            self._follow_layouts()
        if self.use is not None:
            self.use.before_backward()
        now, undoable = Timestamp(self.device), self.use.undoable if self.use else ()
        self._exchange = Exchange(now, has_joined(model), self.loss_scale, undoable)
        self._sampler.begin()
        self.pipeline.begin(holds_buckets=self.reducer.defers_results or self._sampler.active)
        return now

    def _follow_layouts(self) -> None:
        """DDP lays out its rebuilt buckets as the parameters are now. A gradient whose order changes stays whole."""
        for parameter, spec in self.specs.items():
            if (before := spec.order) != memory_order(parameter):
                spec.order, spec.bounds = memory_order(parameter), None
                self._requested.add(spec)
                self.reducer.reorder(spec, before)
                self._layouts.clear()

    def _layout(self, torch_bucket: dist.GradBucket) -> Layout:
        """The bucket's layout, which is kept until DDP rebuilds its buckets."""
        specs = [self.specs[parameter] for parameter in torch_bucket.parameters()]
        index = torch_bucket.index()
        if index not in self._layouts or self._layouts[index].specs != specs:
            self._layouts[index] = Layout(specs)
        return self._layouts[index]

    def _jobs(self, bucket: Bucket, first: bool) -> Iterator[Job]:
        if first:
            yield from self.reducer.begin(self._exchange)
        if bucket.buffer.is_sparse or bucket.layout.specs[0].parameter.is_complex():
            yield self.reducer.reduce_exactly(bucket.buffer)
        elif bucket.layout.spans:
            yield from self._sampler.sample(self.reducer.transport, bucket.buffer, bucket.layout.segments)
            yield from self.reducer.reduce(bucket)

    def _finish(self) -> None:
        self.reducer.finish()
        self._sampler.finish(reports=not self._exchange.joined)
        self._exchange.end = Timestamp(self.device)
        self._exchange.waits.append((self._last_bucket, self._exchange.end))
        self.stats.add_wait(self._last_bucket, self._exchange.end)
        self.stats.add("steps", 1)

    def expect_saves(self, count: int) -> None:
        self.reducer.expect_saves(count)

    def save(self, parameters: list[Tensor]) -> HookState:
        state = HookState(self.settings.name, self.world_size, parameters)
        specs = [self.specs[parameter] for parameter in parameters]
        shares, habits = self.use.for_checkpoint() if self.use else ({}, {})
        state.habits = {spec.parameter: habits[spec] for spec in specs if spec in habits}
        self.reducer.save(state, {spec: shares.get(spec, 1.0) for spec in specs})
        return state

    def load(self, state: HookState, parameters: list[Tensor]) -> list[str]:
        specs = {self.specs[parameter] for parameter in parameters}
        if self.use is not None:
            self.use.load(state.habits, specs)
        return self.reducer.load(state, specs)

    def close(self) -> None:
        for part in (self.pipeline, self.reducer, self.partial, self._used, self.use):
            if part is not None:
                part.close()
