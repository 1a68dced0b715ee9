"""
Runs the communication for DDP's buckets while the backward pass goes on, and completes the futures that DDP waits on.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..runtime.clock import Timestamp, has_streams
from ..runtime.executor import Executor, Job, Schedule
from ..runtime.peer_failures import describe_failure
from ..runtime.torch_internals import is_profiling
from ..runtime.transport import Transport


@dataclass
class _InFlight:
    """A bucket whose future has been given to DDP and has not been completed yet."""

    buffer: Tensor
    future: torch.futures.Future
    # The number of the bucket's jobs that are running, plus one while more jobs may follow. At 0 the bucket is
    # averaged.
    open_jobs: int = 1


class BucketPipeline:
    """
    Runs the jobs that average DDP's buckets, overlapping those of successive buckets, and completes the buckets'
    futures in order.

    A job is a generator that yields each collective that it starts. On gloo, the jobs run on a worker thread. On other
    backends they run on the calling thread, and their kernels go to a side stream if the model is on one GPU.

    Once a job has raised, the pipeline stays failed: that bucket and every later bucket raise too.

    Args:
        name: The hook's name, for error messages.
        transport: The connection between the ranks that the jobs use. On gloo, it is broken after an error.
        devices: The devices that hold the model's parameters.
    """

    def __init__(self, name: str, transport: Transport, devices: Sequence[torch.device]) -> None:
        self._name = name
        self._transport = transport
        # A worker thread needs process groups of its own, or its collectives would race with DDP's. The transport has
        # such groups on gloo.
        self.threaded = transport.is_private
        self._future_devices: list = [device for device in devices if has_streams(device)]
        device = devices[0]
        stream = torch.get_device_module(device).Stream(device) if self._future_devices == [device] else None
        self._executor = Executor(device, stream, self.threaded, self._fail)
        self._schedule = Schedule()
        self._in_flight: deque[_InFlight] = deque()
        self._error: BaseException | None = None
        self._message = ""
        self._holds_buckets = self._is_closed = False
        self._on_this_thread = False

    def begin(self) -> None:
        """
        Prepares for a new backward pass. Its buckets are not held back, even if the last pass called `hold_buckets`.

        If the torch profiler is running, this pass's communication runs on the calling thread and not on a worker
        thread, so that the profiler sees it.
        """
        self._holds_buckets = False
        self._on_this_thread = is_profiling()

    def hold_buckets(self) -> None:
        """
        Delays the future of every pending and later bucket of this backward pass until the whole pass has finished.

        Call this method if the buckets will still be read or changed at the end of the pass.
        """
        self._holds_buckets = True

    def submit(
        self, buffer: Tensor, jobs: Iterable[Job], ready: Timestamp, finish: Callable[[], None] | None
    ) -> torch.futures.Future:
        """
        Queues `jobs`, which average the bucket `buffer` in place, and returns a future that completes with `buffer`.

        Args:
            jobs: Generators that yield the collectives that they start. They are iterated only when their turn comes.
            ready: The point on the device's stream at which `buffer` holds this rank's gradients.
            finish: `None`, except for the last bucket of a backward pass. It is called once the jobs of all buckets
                have ended, and before the remaining futures complete.
        """
        entry = _InFlight(buffer, torch.futures.Future(devices=self._future_devices))
        self._in_flight.append(entry)
        self._executor.submit(self._task(jobs, entry, finish), ready, self._on_this_thread)
        if self.threaded:
            return entry.future.then(self._deliver)
        # Without a worker thread, the jobs share DDP's process group. An error must be raised now, or DDP's next
        # collective on this rank would be matched with a peer's collective for this bucket.
        self._raise_if_failed()
        return entry.future

    def _task(self, jobs: Iterable[Job], entry: _InFlight, finish: Callable[[], None] | None) -> Job:
        """
        Returns a job (a generator of collectives) that starts each of `jobs`, which average the bucket `entry`, and
        yields the collectives that its runner must wait for meanwhile.

        The bucket's jobs usually remain unfinished, and advance when later buckets arrive. `finish` is `None` except
        for the last bucket of a backward pass. For that bucket, the jobs of all buckets are run to their end, `finish`
        is called, and all remaining futures are completed.
        """
        for job in jobs:
            entry.open_jobs += 1
            yield from self._schedule.add(self._counted(job, entry))
        if finish is None:
            entry.open_jobs -= 1
            return
        # The last bucket's `open_jobs` never reaches 0, so DDP keeps waiting until `finish` has updated the hook's
        # state.
        yield from self._schedule.drain()
        finish()
        # The buckets are counted first, because the next backward pass may append a bucket as soon as the last future
        # completes.
        for _ in range(len(self._in_flight)):
            self._release()

    def _counted(self, job: Job, entry: _InFlight) -> Job:
        """
        Returns a job (a generator of collectives) that runs `job`, and then counts it as finished for the bucket
        `entry`.

        The returned job then completes the futures of the oldest buckets that have no job left, unless `hold_buckets`
        has been called in this backward pass.
        """
        yield from job
        entry.open_jobs -= 1
        # Completing a future early lets DDP copy that bucket into `.grad` while later buckets are still being sent.
        while not self._holds_buckets and self._in_flight[0].open_jobs == 0:
            self._release()

    def _release(self) -> None:
        """Hands the oldest pending bucket back to DDP, by completing its future."""
        entry = self._in_flight.popleft()
        entry.future.set_result(entry.buffer)

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            raise RuntimeError(self._message) from self._error

    def _deliver(self, future: torch.futures.Future) -> Tensor:
        """
        Returns the bucket that `future` holds, or raises `RuntimeError` if the averaging of any bucket has failed.
        When a worker thread does the averaging, DDP waits on `future.then(self._deliver)`.
        """
        # DDP notices an error in a future only if a `then` callback has raised it.
        self._raise_if_failed()
        return future.value()

    def _fail(self, error: BaseException) -> None:
        """
        Handles an error that was raised while a bucket was averaged. The `Executor` that runs the averaging calls this
        method with the first error, and again for each later bucket.

        The first call records the error and, on gloo, breaks the connections of the hook's own process groups, so that
        the other ranks raise too and do not wait. Every call completes all pending futures, so that DDP gets the
        error.
        """
        if self._error is None:
            self._transport.hang_up()
            what = f"The {self._name} communication hook"
            self._message = describe_failure(what, self._transport.rank, error, asks_peers=not self._is_closed)
            self._error = error
        while self._in_flight:
            self._release()

    def close(self) -> None:
        """
        Shuts the pipeline down, so that it cannot be used again. On gloo, this breaks the connections of the hook's
        own process groups, and stops the worker thread.
        """
        self._is_closed = True
        # At exit, this process may stay alive to serve another rank's checkpoint. A rank that still expects gradients
        # from this process must fail now, and not wait that long.
        self._transport.hang_up()
        self._executor.close()
        # The executor refers back to this object. Breaking that reference cycle lets the process group close without
        # waiting for the garbage collector.
        del self._executor
