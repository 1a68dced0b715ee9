"""Runs the jobs of DDP's buckets, and completes their futures."""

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
    buffer: Tensor
    future: torch.futures.Future
    # The jobs not yet over, and one more until all have started.
    open_jobs: int = 1


class BucketPipeline:
    """
    Overlaps the jobs of successive buckets, and hands the buckets back in order. After a failure, every future raises.

    Args:
        name: The hook's, for errors.
        devices: Those of the model's parameters.
    """

    def __init__(self, name: str, transport: Transport, devices: Sequence[torch.device]) -> None:
        self._name = name
        self._transport = transport
        # A worker thread runs the jobs if it has groups of its own.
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
        """Starts a backward pass."""
        self._holds_buckets = False
        self._on_this_thread = is_profiling()

    def hold_buckets(self) -> None:
        """From now on in this backward pass, no bucket is handed back before the last is done."""
        self._holds_buckets = True

    def submit(
        self, buffer: Tensor, jobs: Iterable[Job], ready: Timestamp, finish: Callable[[], None] | None
    ) -> torch.futures.Future:
        """
        Queues the jobs that average `buffer`, and returns its future.

        Args:
            ready: When the device has written `buffer`.
            finish: Given with the last bucket, and called once all jobs are over.
        """
        entry = _InFlight(buffer, torch.futures.Future(devices=self._future_devices))
        self._in_flight.append(entry)
        self._executor.submit(self._task(jobs, entry, finish), ready, self._on_this_thread)
        if self.threaded:
            return entry.future.then(self._deliver)
        # At once, or DDP's next collective on the shared group would meet a peer's bucket.
        self._raise_if_failed()
        return entry.future

    def _task(self, jobs: Iterable[Job], entry: _InFlight, finish: Callable[[], None] | None) -> Job:
        for job in jobs:
            entry.open_jobs += 1
            yield from self._schedule.add(self._counted(job, entry))
        if finish is None:
            entry.open_jobs -= 1
            return
        # The last bucket stays open, which holds DDP back until the state is committed.
        yield from self._schedule.drain()
        finish()
        # Counted first, since the next backward may append as soon as the last is released.
        for _ in range(len(self._in_flight)):
            self._release()

    def _counted(self, job: Job, entry: _InFlight) -> Job:
        yield from job
        entry.open_jobs -= 1
        # DDP copies finished buckets out while later ones are on the wire.
        while not self._holds_buckets and self._in_flight[0].open_jobs == 0:
            self._release()

    def _release(self) -> None:
        entry = self._in_flight.popleft()
        entry.future.set_result(entry.buffer)

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            raise RuntimeError(self._message) from self._error

    def _deliver(self, future: torch.futures.Future) -> Tensor:
        # DDP sees an error only if a callback raises it.
        self._raise_if_failed()
        return future.value()

    def _fail(self, error: BaseException) -> None:
        if self._error is None:
            self._transport.hang_up()
            what = f"The {self._name} communication hook"
            self._message = describe_failure(what, self._transport.rank, error, asks_peers=not self._is_closed)
            self._error = error
        while self._in_flight:
            self._release()

    def close(self) -> None:
        self._is_closed = True
        # This process may linger for a save, and a rank that still expects its gradients must not wait that long.
        self._transport.hang_up()
        self._executor.close()
        # Breaks the circle through the executor, so that the group closes now.
        del self._executor
