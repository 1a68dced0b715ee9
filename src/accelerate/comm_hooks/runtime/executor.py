"""
Runs communication while the backward pass goes on, in an order that is the same on every rank.

Communication is written as *jobs*. A job is a generator that yields each collective that it starts:

```python
def job():
    encode(values, message)
    yield transport.all_reduce(message)  # Resumed once the all-reduce has finished.
    decode(message, values)
```

`Schedule` overlaps jobs in *rounds*. Each new job causes one round:

1. The new job runs until it has started its first collective.
2. Each earlier job, oldest first, waits for its pending collective, and then runs until it has started another or has
   ended.

The order of the collectives therefore depends only on the order of the jobs, and never on timing. Callbacks on futures
would not give that guarantee. `run_overlapped` runs jobs on the calling thread, and `Executor` runs them on a worker
thread or a side stream.
"""

import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

import torch

from .clock import Timestamp, adopt_device, profiler_range
from .torch_internals import is_profiling


_UNCHANGED: AbstractContextManager = nullcontext()
_Result = TypeVar("_Result")


class Work(Protocol):
    """Any object whose `wait` waits for a collective that has been started, such as a `torch.distributed.Work`."""

    def wait(self) -> object: ...


class Works(list[Work]):
    """
    A list of started collectives that can stand in for a single `torch.distributed.Work`: `wait` waits for them all.

    A job (a generator that yields each collective that it starts) can yield an empty `Works` to let other jobs run,
    without waiting for anything.
    """

    def wait(self) -> None:
        for work in self:
            work.wait()


# A generator that yields each collective that it starts. It is resumed once that collective has finished.
Job = Iterator[Work]


class Schedule:
    """
    Overlaps jobs, which are generators that yield each collective that they start.

    Whenever a job is added, it starts its first collective, and every earlier job then advances by one collective. So
    one of DDP's gradient buckets is compressed while others are being sent, and few buckets are in flight at once. The
    order of the collectives never depends on timing, so it is the same on every rank.
    """

    def __init__(self) -> None:
        self._running: list[tuple[Job, Work]] = []

    def add(self, job: Job) -> Job:
        """
        Returns a generator that adds `job`, itself a generator that yields each collective that it starts, to this set
        of overlapping jobs. Nothing happens until the result is iterated.

        The iteration runs `job` up to its first collective, and then advances each earlier job by one collective,
        oldest first. It yields each earlier job's pending collective, and the caller must wait for that collective
        before it continues the iteration.
        """
        earlier, self._running = self._running, []
        first = next(job, None)
        for other, work in earlier:
            yield work
            if (following := next(other, None)) is not None:
                self._running.append((other, following))
        if first is not None:
            self._running.append((job, first))

    def drain(self) -> Job:
        """
        Returns a generator that runs all added jobs (generators that yield each collective that they start) to their
        ends. Nothing happens until the result is iterated.

        It yields each pending collective, and the caller must wait for that collective before it continues the
        iteration.
        """
        while self._running:
            yield from self.add(iter(()))


def with_deferred_wait(job: Generator[Work, None, _Result]) -> Generator[Work, None, _Result]:
    """
    Returns a job (a generator that yields each collective that it starts) that does what `job` does, but waits for the
    first collective one turn later.

    When run, the new job starts that collective as usual, and then pauses once so that the scheduler turns to the next
    job. That job can queue its transfer before the first is waited for, so a slow link does not go idle in between.
    `job` must yield at least once, and its return value is passed on.
    """
    work = next(job)
    yield Works()
    yield work
    return (yield from job)


def as_one_job(jobs: Iterable[Job]) -> Job:
    """
    Combines `jobs`, which are generators that yield each collective that they start, into a single such generator.
    Nothing happens until the result is run, and it ends when all `jobs` have ended.

    The jobs overlap: each starts its first collective before the earlier jobs' collectives are waited for. Use this
    function when some code must run after a group of jobs.
    """
    schedule = Schedule()
    for job in jobs:
        yield from schedule.add(job)
    # Pausing for a round lets the caller's next job start its transfer before the last transfers here are waited for,
    # so that the link does not go idle.
    yield Works()
    yield from schedule.drain()


def run_overlapped(jobs: Iterable[Job]) -> None:
    """
    Runs `jobs`, which are generators that yield each collective that they start, on the calling thread. Waits for each
    collective, and returns when all jobs have ended.

    The jobs overlap: each starts its first collective before the earlier jobs' collectives are waited for. The order
    never depends on timing, so it is the same on every rank.
    """
    schedule = Schedule()
    for job in jobs:
        wait_for_each(schedule.add(job))
    wait_for_each(schedule.drain())


def wait_for_each(works: Iterable[Work]) -> None:
    """
    Calls `wait` on each collective that `works` yields, in turn. If `works` is a generator that starts the
    collectives, this runs the generator to its end.
    """
    is_profiled = is_profiling()
    for work in works:
        if is_profiled:
            with profiler_range("exchange"):
                work.wait()
        else:
            work.wait()


class Executor:
    """
    Runs tasks one after the other, in the order of their submission, without holding up the backward pass.

    A task is a generator that yields collectives, and the executor waits for each of them. On gloo, such a wait blocks
    the host, so a worker thread runs the tasks. On NCCL, a wait only makes one stream wait for another, so the calling
    thread runs the tasks.

    Args:
        stream: A side stream for the tasks' kernels, or `None` to use the current stream.
        threaded: Whether to start a worker thread.
        on_failure: Called with the error if a task raises. Later tasks are not run: this function is called with the
            same error in place of each.
    """

    def __init__(
        self,
        device: torch.device,
        stream: torch.Stream | None,
        threaded: bool,
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._device, self._device_type = device, device.type
        self._stream = stream
        self._on_failure = on_failure
        self._error: BaseException | None = None
        self._queue: queue.SimpleQueue[tuple[Job, Timestamp] | None] = queue.SimpleQueue()
        self._worker = threading.Thread(target=self._work, name="comm-hook", daemon=True) if threaded else None
        if self._worker:
            self._worker.start()

    def submit(self, task: Job, submitted: Timestamp, on_this_thread: bool) -> None:
        """
        Queues `task`, a generator that yields the collectives to wait for, for the worker thread, or runs `task` now
        if there is no worker thread.

        Args:
            submitted: The point on the caller's stream at which the task's inputs are ready. If the executor has a
                side stream for its kernels, that stream waits for this point.
            on_this_thread: Whether to run the task now even if there is a worker thread. That is for the torch
                profiler, which sees no other thread. Change this value only when all earlier tasks have ended.
        """
        if self._worker and not on_this_thread:
            self._queue.put((task, submitted))
        else:
            self._run(task, submitted)

    def _work(self) -> None:
        """Runs queued tasks until `close` is called. This is the worker thread's main function."""
        # torch applies the process's number of intra-op threads to a new thread only at a call such as this one.
        torch.get_num_threads()
        torch.set_grad_enabled(False)
        adopt_device(self._device)
        while (item := self._queue.get()) is not None:
            self._run(*item)
            # Otherwise this thread would keep the task's objects alive while it waits for the next task.
            del item

    def _run(self, task: Job, submitted: Timestamp) -> None:
        """
        Runs `task`, a generator that yields the collectives to wait for, to its end. If the executor has a side
        stream, the task runs there, after the point `submitted` on the submitter's stream.

        If the task raises, the constructor's `on_failure` is called with the error. Once any task has raised, later
        tasks are skipped, and `on_failure` gets the same error for each.
        """
        on_stream = _UNCHANGED
        if self._stream is not None and submitted.event is not None:
            self._stream.wait_event(submitted.event)
            on_stream = torch.get_device_module(self._device).stream(self._stream)
        with on_stream:
            try:
                if self._error is None:
                    self._run_untracked(task)
            except Exception as error:
                self._error = error
            if self._error is not None:
                self._on_failure(self._error)

    def _run_untracked(self, task: Job) -> None:
        """
        Runs `task`, a generator that yields the collectives to wait for, to its end, with autograd and autocast turned
        off.

        Both are usually off already, and entering their contexts is slow, so the contexts are entered only if needed.
        """
        if torch.is_grad_enabled() or torch.is_autocast_enabled(self._device_type):
            with torch.no_grad(), torch.autocast(self._device_type, enabled=False):
                wait_for_each(task)
        else:
            wait_for_each(task)

    def close(self) -> None:
        """
        Lets the worker thread finish the queued tasks, and waits until the thread has ended. Does not wait if there is
        no worker thread, or if that thread is the caller.
        """
        self._queue.put(None)
        # The garbage collector may call this method on the worker thread, which cannot join itself.
        if self._worker and self._worker is not threading.current_thread():
            self._worker.join()
