"""Runs collectives while backward goes on, in an order that is the same on every rank."""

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
    """A collective that has been started."""

    def wait(self) -> object: ...


class Works(list[Work]):
    """Several operations, or none, waited for as one."""

    def wait(self) -> None:
        for work in self:
            work.wait()


# A generator that yields each collective that it starts. It is resumed once that collective has finished.
Job = Iterator[Work]


class Schedule:
    """
    Pipelines jobs: each new job starts, and then every earlier job advances by one collective. So a bucket is encoded
    while others are on the wire, few are in flight at once, and the order never depends on timing.
    """

    def __init__(self) -> None:
        self._running: list[tuple[Job, Work]] = []

    def add(self, job: Job) -> Job:
        """Starts `job`, and advances the earlier jobs. It yields the collectives that the caller must wait for."""
        earlier, self._running = self._running, []
        first = next(job, None)
        for other, work in earlier:
            yield work
            if (following := next(other, None)) is not None:
                self._running.append((other, following))
        if first is not None:
            self._running.append((job, first))

    def drain(self) -> Job:
        """Advances all jobs to their end."""
        while self._running:
            yield from self.add(iter(()))


def with_deferred_wait(job: Generator[Work, None, _Result]) -> Generator[Work, None, _Result]:
    """Waits for the job's transfer one round later, when the next job's is queued. The slow link then never idles."""
    work = next(job)
    yield Works()
    yield work
    return (yield from job)


def as_one_job(jobs: Iterable[Job]) -> Job:
    """Runs `jobs`, overlapped as by `Schedule`, and ends with the last of them."""
    schedule = Schedule()
    for job in jobs:
        yield from schedule.add(job)
    # Lets the next job start its transfer before this one's is waited for, so that the link never idles.
    yield Works()
    yield from schedule.drain()


def run_overlapped(jobs: Iterable[Job]) -> None:
    """Runs `jobs` to their end on the calling thread, overlapped as by `Schedule`."""
    schedule = Schedule()
    for job in jobs:
        wait_for_each(schedule.add(job))
    wait_for_each(schedule.drain())


def wait_for_each(works: Iterable[Work]) -> None:
    """Waits for each collective in turn. If `works` is a job, that runs the job to its end."""
    is_profiled = is_profiling()
    for work in works:
        if is_profiled:
            with profiler_range("exchange"):
                work.wait()
        else:
            work.wait()


class Executor:
    """
    Runs tasks first in, first out. On gloo, waiting for a collective blocks the host, so a worker thread runs them.
    On NCCL it only orders streams, so the calling thread does.

    Args:
        stream: A side stream for the tasks' kernels, or `None`.
        on_failure: Called with the first error, and again in place of each later task.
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
        Queues `task`, to start once the device has reached `submitted`.

        `on_this_thread` is for the profiler, which sees no other thread. It may change only while no task is open.
        """
        if self._worker and not on_this_thread:
            self._queue.put((task, submitted))
        else:
            self._run(task, submitted)

    def _work(self) -> None:
        # A new thread takes on the process's thread count only at a call such as this.
        torch.get_num_threads()
        torch.set_grad_enabled(False)
        adopt_device(self._device)
        while (item := self._queue.get()) is not None:
            self._run(*item)
            del item

    def _run(self, task: Job, submitted: Timestamp) -> None:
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
        """Runs `task` without autograd and autocast. Both are usually off already, and entering a context is slow."""
        if torch.is_grad_enabled() or torch.is_autocast_enabled(self._device_type):
            with torch.no_grad(), torch.autocast(self._device_type, enabled=False):
                wait_for_each(task)
        else:
            wait_for_each(task)

    def close(self) -> None:
        self._queue.put(None)
        # The garbage collector may close us from the worker itself.
        if self._worker and self._worker is not threading.current_thread():
            self._worker.join()
