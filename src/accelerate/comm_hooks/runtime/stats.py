"""The figures behind `Accelerator.comm_stats`."""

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
# A model that only runs forward gathers weights, and never ends a step.
_MOST_INTERVALS = 2**14


def is_sampled(step: int) -> bool:
    """Whether to measure this step closely, counting from 1. Powers of two give a short training run a figure too."""
    return step % _SAMPLED_EVERY == 0 or step.bit_count() == 1


class Wait(NamedTuple):
    """A time in which training waited for an exchange, which has been under way since `sending_since`."""

    start: Timestamp
    end: Timestamp
    sending_since: Timestamp


class Stats:
    """
    One model's totals. A time or a sample counts once the device has got there, so reading never waits for it.

    A `reader` is any object that resets the totals for itself alone, so that a script's own resets are undisturbed.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._pending_waits: deque[tuple[Timestamp, Timestamp]] = deque()
        # The codecs' intervals in this step and in earlier ones. `None` is a step that counts as the last timed one.
        self._intervals: _Intervals | None = deque(maxlen=_MOST_INTERVALS)
        self._pending_steps: deque[_Intervals | None] = deque()
        self._last_timed: defaultdict[str, float] = defaultdict(float)
        self._samples: deque[HostCopy] = deque()
        self._at_reset: WeakKeyDictionary[object, dict[str, float]] = WeakKeyDictionary()
        self._waits: WeakKeyDictionary[object, list[Wait]] = WeakKeyDictionary()
        self.squared_error = self.squared_gradient = self.worst_tensor_error = 0.0
        # Figures that a feature adds to `comm_stats`, by key. Of several models, the smallest figure is shown.
        self.extra_figures: dict[str, float] = {}

    def count_bytes(self, within_node: float, between_nodes: float) -> None:
        with self._lock:
            self._totals["bytes_within_node"] += within_node
            self._totals["bytes_between_nodes"] += between_nodes

    def count_plain(self, amount: float, share_between_nodes: float) -> None:
        """Counts bytes that would have been sent without a hook."""
        with self._lock:
            self._totals["bytes_plain_ddp"] += amount
            self._totals["plain_between_nodes"] += amount * share_between_nodes

    def add_wait(self, start: Timestamp, end: Timestamp, sending_since: Timestamp | None = None) -> None:
        """Counts a time in which training waited for other ranks. The exchange may have begun earlier."""
        if start.is_captured or end.is_captured:
            return
        with self._lock:
            self._pending_waits.append((start, end))
            for waits in self._waits.values():
                waits.append(Wait(start, end, sending_since or start))
            # They would otherwise pile up until someone asks.
            self._take_in()

    def take_waits(self, reader: object) -> list[Wait]:
        """The waits since `reader` last asked, whether or not the device has got there."""
        with self._lock:
            waits, self._waits[reader] = self._waits.get(reader, []), []
            return waits

    def add_error_sample(self, figures: torch.Tensor) -> None:
        self._samples.append(HostCopy(figures))

    def end_step(self, is_local: bool = False) -> None:
        """Counts a step. Events cost a device's host too much to time the codecs in any but sampled steps."""
        with self._lock:
            self._totals["steps"] += 1
            self._totals["local_steps"] += is_local
            self._pending_steps.append(None if is_capturing(self._device) else self._intervals)
            is_timed = not has_streams(self._device) or is_sampled(int(self._totals["steps"]) + 1)
            self._intervals = deque(maxlen=_MOST_INTERVALS) if is_timed else None

    def timing(self, name: str) -> AbstractContextManager:
        """Adds the block's time on the device to the total `name`."""
        is_timed = self._intervals is not None and not is_capturing(self._device)
        return self._timed(name) if is_timed else profiler_range(name)

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = Timestamp(self._device)
        with profiler_range(name):
            yield
        if (intervals := self._intervals) is not None:
            intervals.append((f"{name}_seconds", start, Timestamp(self._device)))

    def _take_in(self) -> None:
        """Adds what the device has finished to the totals."""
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
        """The totals since the last reset."""
        with self._lock:
            self._take_in()
            before = self._at_reset.get(reader := reader or self, {})
            if reset:
                self._at_reset[reader] = dict(self._totals)
            return defaultdict(float, {name: total - before.get(name, 0) for name, total in self._totals.items()})


def _ratio(plain: float, sent: float) -> float:
    return plain / sent if sent else 1.0


def summarize(models: Iterable[Stats], reset: bool = False, reader: object = None) -> dict[str, float]:
    """Adds up the models' figures under the keys of `comm_stats`."""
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
