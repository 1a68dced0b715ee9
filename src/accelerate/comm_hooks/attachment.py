"""Connects one DDP model to a reducer: takes its buckets, runs their jobs, and completes their futures."""

import weakref
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .accumulation import AccumulationWatch
from .clock import Mark, has_streams
from .error_sample import ErrorSample, combine, is_sampled
from .executor import Executor, Job, Schedule
from .layout import Bucket, Layout, Slot, make_slots
from .link import Link, all_reduce_bytes, hang_up, is_gloo, open_gloo, shared_name
from .partial_gradients import PartialGradients
from .reducers.base import Context, Exchange, Reducer
from .settings import Settings
from .stats import Stats
from .torch_internals import averages_over_active_ranks, has_joined, is_in_join, is_profiling


@dataclass
class _InFlight:
    buffer: Tensor
    future: torch.futures.Future
    # The jobs not yet over, and one more until all have started.
    open_jobs: int = 1


class Attachment:
    """Holds the model only weakly: torch keeps the hook where the garbage collector cannot see it."""

    def __init__(self, model: Any, settings: Settings) -> None:
        assert settings.built_in is not None
        options = settings.all_options
        self.settings = settings
        self.slots, self.unmatched_patterns = make_slots(model, options.get("exclude", ()))
        self.group = options.get("process_group") or model.process_group
        self.loss_scale: Callable[[], float] = lambda: 1.0
        self._model = weakref.ref(model)
        devices = list(dict.fromkeys(parameter.device for parameter in self.slots))
        self.device = device = devices[0]
        self._future_devices: list = [device for device in devices if has_streams(device)]
        self.stats = Stats(device)
        self.count_bytes = partial(self.stats.add, "bytes_sent")

        # DDP's own collectives would race with a worker thread's on a shared group.
        self._threaded = is_gloo(self.group, device)
        group = open_gloo(self.group, device, shared_name(self.group, device)) if self._threaded else self.group
        self._link = Link(group, self.count_bytes)
        context = Context(self.group, self._link, device, self.stats, options, str(settings.wrapper))
        self.reducer: Reducer = settings.built_in.reducer_class()(context)
        stream = torch.get_device_module(device).Stream(device) if self._future_devices == [device] else None
        self._executor = Executor(device, stream, self._threaded, self._fail)
        self._schedule = Schedule()

        self._layouts: dict[int, Layout] = {}
        self._in_flight: deque[_InFlight] = deque()
        self._samples: list[ErrorSample] = []
        self._exchanges = 0
        self._error: BaseException | None = None
        self.world_size = self._link.size
        self.partial = PartialGradients(self.world_size)
        self._claimed: set[Slot] = set()
        # With bucket views DDP keeps every result, so it does not matter which parameters were used.
        skips_unused = (model.find_unused_parameters or model.static_graph) and not model.gradient_as_bucket_view
        self._used: set[Slot] = set()
        tracked = self.slots.values() if skips_unused and self.reducer.tracks_unused else ()
        self._watches = [AccumulationWatch(slot.parameter, partial(self._used.add, slot)) for slot in tracked]

    def claim(self, parameter: Tensor, bounds: tuple[int, ...] | None) -> None:
        """Says what an optimizer needs of a gradient: slices, or with `None` all. If two differ, it stays whole."""
        slot = self.slots[parameter]
        conflicts = slot in self._claimed and slot.bounds != bounds
        self._claimed.add(slot)
        sliceable = self.reducer.scatters and not (slot.sparse or parameter.is_complex())
        slot.bounds = bounds if sliceable and not conflicts else None
        self._layouts.clear()
        if slot.bounds is not None:
            self.partial.watch(slot)

    def __call__(self, torch_bucket: Any) -> torch.futures.Future:
        now, buffer = Mark(self.device), torch_bucket.buffer()
        first, last = torch_bucket.index() == 0, torch_bucket.is_last()
        if first:
            self._begin(now)
        bucket = Bucket(buffer, self._layout(torch_bucket))
        if self._watches:
            bucket.unused = set(bucket.layout.slots) - self._used
        if self.partial.restore_in(bucket):
            now = Mark(self.device)
        self.stats.add("bytes_plain_ddp", all_reduce_bytes(buffer, self._link.size))
        if last:
            self._exchange.last_bucket = now
            self._used.clear()
            self.partial.mark_after_backward()
        entry = _InFlight(buffer, torch.futures.Future(devices=self._future_devices))
        result = entry.future.then(self._deliver)
        self._in_flight.append(entry)
        self._executor.submit(self._task(bucket, entry, first, last), now, on_this_thread=self._profiling)
        if not self._threaded:
            # At once, or DDP's next collective on the shared group would meet a peer's bucket.
            self._raise_if_failed()
        return result

    def _begin(self, now: Mark) -> None:
        model = self._model()
        if is_in_join(model) and self.partial.in_use:
            raise RuntimeError("A rank that has joined never steps its slices. Do not join with a sharded optimizer.")
        if averages_over_active_ranks(model):
            raise RuntimeError(
                "Communication hooks divide by the initial world size. Join with `divide_by_initial_world_size=True`."
            )
        self._exchanges += 1
        self._exchange = Exchange(has_joined(model), self.loss_scale, now)
        self._profiling = is_profiling()

    def _layout(self, torch_bucket: Any) -> Layout:
        slots = [self.slots[parameter] for parameter in torch_bucket.parameters()]
        index = torch_bucket.index()
        if index not in self._layouts or self._layouts[index].slots != slots:
            self._layouts[index] = Layout(slots)
        return self._layouts[index]

    def _jobs(self, bucket: Bucket, first: bool) -> Job:
        if first:
            yield from self.reducer.begin(self._exchange)
        if bucket.buffer.is_sparse or bucket.layout.slots[0].parameter.is_complex():
            yield self.reducer.reduce_exactly(bucket.buffer)
        elif bucket.layout.spans:
            if self.settings.has_hook and is_sampled(self._exchanges):
                self._samples.append(ErrorSample(self._link, bucket, self._exchanges))
                yield self._samples[-1].average()
            yield from self.reducer.reduce(bucket)

    def _task(self, bucket: Bucket, entry: _InFlight, first: bool, last: bool) -> Job:
        for job in self._jobs(bucket, first):
            entry.open_jobs += 1
            yield from self._schedule.add(self._counted(job, entry))
        # The last bucket holds DDP back until the state is committed.
        entry.open_jobs -= not last
        if last:
            yield from self._schedule.drain()
            self._finish()

    def _counted(self, job: Job, entry: _InFlight) -> Job:
        yield from job
        entry.open_jobs -= 1
        # DDP copies finished buckets out while later ones are on the wire.
        if not (self.reducer.defers_results or self._samples):
            while self._in_flight[0].open_jobs == 0:
                self._release()

    def _finish(self) -> None:
        self.reducer.finish()
        if self._samples and not self._exchange.joined:
            self.stats.add_error_sample(combine(self._samples, self.device))
        self._samples = []
        self._exchange.end = Mark(self.device)
        assert self._exchange.last_bucket is not None
        self.stats.add_interval("wait", self._exchange.last_bucket, self._exchange.end)
        self.stats.add("steps", 1)
        self.stats.totals()
        # Counted first, since the next backward may append as soon as the last is released.
        for _ in range(len(self._in_flight)):
            self._release()

    def _release(self) -> None:
        entry = self._in_flight.popleft()
        entry.future.set_result(entry.buffer)

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            raise RuntimeError(
                f"The {self.settings.name} communication hook failed on rank {self._link.rank}: {self._error!r}"
            ) from self._error

    def _deliver(self, future: torch.futures.Future) -> Tensor:
        # DDP sees an error only if a callback raises it.
        self._raise_if_failed()
        return future.value()

    def _fail(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error
            if self._threaded:
                hang_up(self._link.group)
        while self._in_flight:
            self._release()

    def slots_of(self, parameters: Collection[Tensor]) -> set[Slot]:
        return {self.slots[parameter] for parameter in parameters}

    def close(self) -> None:
        # This process may linger for a save, and a rank that still expects its gradients must not wait that long.
        if self._threaded:
            hang_up(self._link.group)
        self._executor.close()
        self.reducer.close()
        self.partial.close()
        for watch in self._watches:
            watch.remove()
        # Breaks the circle through the executor, so that the group closes and the state is freed now.
        del self._executor
