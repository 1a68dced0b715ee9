"""Counts the bytes, times and compression errors that `Accelerator.comm_stats` reports."""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from .clock import HostCopy, Timestamp, has_streams, is_capturing, profiler_range


_BYTES = ("bytes_within_node", "bytes_between_nodes", "bytes_plain_ddp")
_TIMES = ("wait_seconds", "encode_seconds", "decode_seconds")
_SAMPLED_EVERY = 32
_Intervals = deque[tuple[str, Timestamp, Timestamp]]
# Limits the timed intervals that are kept for one step. A model that only runs forward passes may gather weights
# without ever ending a step, and its list would otherwise grow forever.
_MOST_INTERVALS = 2**14


def is_sampled(step: int) -> bool:
    """
    Returns whether to take the costly measurements, such as the compression error, in step number `step`, counted from
    1.

    The sampled steps are 1, 2, 4, 8, 16 and every multiple of 32. The early ones give a short training run a figure
    too.
    """
    return step % _SAMPLED_EVERY == 0 or step.bit_count() == 1


class Wait(NamedTuple):
    """
    An interval in which training waited for communication.

    Args:
        start, end: The interval.
        sending_since: When that communication began. It is earlier than `start` if it overlapped with computation.
    """

    start: Timestamp
    end: Timestamp
    sending_since: Timestamp


class Stats:
    """
    The running totals of one model's communication on this rank: bytes, steps and seconds, and the last measured
    compression error.

    On a GPU, a time or a measured error is added only once the device has finished that work. So reading the totals
    never waits for the device, but may miss the latest step. Several threads may use this object.

    Some methods take a `reader`, which is any object that identifies the caller. Each reader has its own point of
    reset, so that the printed report of `comm_report` and the user's script do not reset each other's totals.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._pending_waits: deque[tuple[Timestamp, Timestamp]] = deque()
        # The intervals of encoding and decoding in the current step, or `None` if this step is not timed.
        # `_pending_steps` holds the same for ended steps that are not in the totals yet. A step that was not timed is
        # assumed to take as long as the last timed step, whose sums are in `_last_timed`.
        self._intervals: _Intervals | None = deque(maxlen=_MOST_INTERVALS)
        self._pending_steps: deque[_Intervals | None] = deque()
        self._last_timed: defaultdict[str, float] = defaultdict(float)
        self._samples: deque[HostCopy] = deque()
        self._at_reset: WeakKeyDictionary[object, dict[str, float]] = WeakKeyDictionary()
        self._waits: WeakKeyDictionary[object, list[Wait]] = WeakKeyDictionary()
        self.squared_error = self.squared_gradient = self.worst_tensor_error = 0.0
        # Further entries that a feature adds to `comm_stats`. If several models have the same key, the smallest value
        # is shown.
        self.extra_figures: dict[str, float] = {}

    def count_bytes(self, within_node: float, between_nodes: float) -> None:
        """Adds the bytes that this rank has sent to ranks on its own machine, and to ranks on other machines."""
        with self._lock:
            self._totals["bytes_within_node"] += within_node
            self._totals["bytes_between_nodes"] += between_nodes

    def count_plain(self, amount: float, share_between_nodes: float) -> None:
        """
        Adds `amount` to the bytes that this rank would have sent without a hook, which is the baseline of the
        compression ratio.

        `share_between_nodes` is the fraction of `amount` that would have gone to other machines.
        """
        with self._lock:
            self._totals["bytes_plain_ddp"] += amount
            self._totals["plain_between_nodes"] += amount * share_between_nodes

    def add_wait(self, start: Timestamp, end: Timestamp, sending_since: Timestamp | None = None) -> None:
        """
        Records that training has waited for communication from `start` to `end`. Ignored during a CUDA graph capture.

        `sending_since` is when that communication began, if it began before the wait.
        """
        if start.is_captured or end.is_captured:
            return
        with self._lock:
            self._pending_waits.append((start, end))
            for waits in self._waits.values():
                waits.append(Wait(start, end, sending_since or start))
            # Pending timestamps would otherwise pile up until someone reads the totals.
            self._take_in()

    def take_waits(self, reader: object) -> list[Wait]:
        """
        Returns the intervals in which training has waited for communication since the last call with the same
        `reader`, which is any object that identifies the caller.

        The first call returns an empty list, and starts the recording for that reader. The device may not have reached
        the returned timestamps yet.
        """
        with self._lock:
            waits, self._waits[reader] = self._waits.get(reader, []), []
            return waits

    def add_error_sample(self, figures: torch.Tensor) -> None:
        """
        Records a measurement of the compression error, without waiting for the device. It replaces the previous
        measurement.

        `figures` holds three values: the squared norm of the error, the squared norm of the exact average, and the
        mean relative error of the worst tensor. A measurement whose norms are not finite is ignored.
        """
        self._samples.append(HostCopy(figures))

    def end_step(self, is_local: bool = False) -> None:
        """
        Counts one training step, and decides whether compression and decompression are timed in the next step.

        On a GPU, only the steps 1, 2, 4, 8, 16 and every multiple of 32 are timed, because recording events costs the
        host too much.

        Args:
            is_local: Whether this was a step that did not average gradients over all ranks, because the option
                `sync_every` makes the ranks train apart between exchanges.
        """
        with self._lock:
            self._totals["steps"] += 1
            self._totals["local_steps"] += is_local
            self._pending_steps.append(None if is_capturing(self._device) else self._intervals)
            is_timed = not has_streams(self._device) or is_sampled(int(self._totals["steps"]) + 1)
            self._intervals = deque(maxlen=_MOST_INTERVALS) if is_timed else None

    def timing(self, name: str) -> AbstractContextManager:
        """
        Returns a context manager that adds its block's time on the device to the total `<name>_seconds`.

        `name` is "encode" or "decode". On a GPU only a sample of the training steps is timed. In the other steps, and
        during a CUDA graph capture, the block is only marked for the torch profiler.
        """
        is_timed = self._intervals is not None and not is_capturing(self._device)
        return self._timed(name) if is_timed else profiler_range(name)

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        """
        Returns a context manager that marks its block for the torch profiler, and records when the device starts and
        ends the block's work.

        If the current training step is being timed, the interval is added to the total `<name>_seconds` after the step
        has ended.
        """
        start = Timestamp(self._device)
        with profiler_range(name):
            yield
        if (intervals := self._intervals) is not None:
            intervals.append((f"{name}_seconds", start, Timestamp(self._device)))

    def _take_in(self) -> None:
        """
        Moves each pending measurement whose result is ready into the statistics, without waiting for the device. Times
        are added to the totals, and a measured compression error replaces the previous one.

        Does nothing during a CUDA graph capture. The caller must hold `self._lock`.
        """
        if is_capturing(self._device):
            return
        while self._pending_waits and self._pending_waits[0][1].has_passed():
            start, end = self._pending_waits.popleft()
            self._totals["wait_seconds"] += end.seconds_since(start)
        while self._pending_steps and all(end.has_passed() for *_, end in reversed(self._pending_steps[0] or ())):
            if (intervals := self._pending_steps.popleft()) is not None:
                self._last_timed.clear()
                for name, start, end in intervals:
                    self._last_timed[name] += end.seconds_since(start)
            for name, seconds in self._last_timed.items():
                self._totals[name] += seconds
        while self._samples and self._samples[0].arrival.has_passed():
            error, gradient, worst = self._samples.popleft().get().tolist()
            if math.isfinite(error + gradient):
                self.squared_error, self.squared_gradient, self.worst_tensor_error = error, gradient, worst

    def totals(self, reset: bool = False, reader: object = None) -> defaultdict[str, float]:
        """
        Returns this rank's totals of bytes, steps and seconds, under names such as "steps" and "wait_seconds". A name
        that was never counted gives 0.

        `reader` is any object that identifies the caller, and `None` stands for the user's script. The totals count
        from that reader's last call with `reset=True`, so readers do not reset each other's totals.
        """
        with self._lock:
            self._take_in()
            before = self._at_reset.get(reader := reader or self, {})
            if reset:
                self._at_reset[reader] = dict(self._totals)
            return defaultdict(float, {name: total - before.get(name, 0) for name, total in self._totals.items()})


def _ratio(plain: float, sent: float) -> float:
    """Returns the compression ratio `plain / sent`, or 1 if nothing was sent."""
    return plain / sent if sent else 1.0


def summarize(models: Iterable[Stats], reset: bool = False, reader: object = None) -> dict[str, float]:
    """
    Combines the statistics of `models` into the dictionary that `Accelerator.comm_stats` returns.

    Bytes and seconds are summed over the models, and `steps` is the largest count of any model. The totals count from
    the last call with `reset=True` by the same `reader`, which is any object that identifies the caller. `None` stands
    for the user's script.
    """
    models = list(models)
    totals = [stats.totals(reset, reader) for stats in models]
    summary: dict[str, float] = {name: round(sum(total[name] for total in totals)) for name in _BYTES}
    summary["bytes_sent"] = summary["bytes_within_node"] + summary["bytes_between_nodes"]
    summary["steps"] = round(max((total["steps"] for total in totals), default=0))
    all_steps = sum(total["steps"] for total in totals)
    summary["local_step_share"] = sum(total["local_steps"] for total in totals) / max(all_steps, 1)
    summary["compression_ratio"] = _ratio(summary["bytes_plain_ddp"], summary["bytes_sent"])
    plain_between = sum(total["plain_between_nodes"] for total in totals)
    summary["compression_ratio_between_nodes"] = _ratio(plain_between, summary["bytes_between_nodes"])
    summary.update({name: float(sum(total[name] for total in totals)) for name in _TIMES})
    gradient = sum(stats.squared_gradient for stats in models)
    summary["relative_error"] = math.sqrt(sum(stats.squared_error for stats in models) / gradient) if gradient else 0.0
    summary["worst_tensor_error"] = max((stats.worst_tensor_error for stats in models), default=0.0)
    for stats in models:
        for name, figure in stats.extra_figures.items():
            summary[name] = min(figure, summary.get(name, figure))
    return summary
