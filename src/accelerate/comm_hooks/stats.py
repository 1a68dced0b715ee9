"""The figures behind `Accelerator.comm_stats`."""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch

from .runtime.clock import HostCopy, Timestamp, profiler_range


_BYTES = ("bytes_within_node", "bytes_between_nodes", "bytes_plain_ddp")
_TIMES = ("wait_seconds", "encode_seconds", "decode_seconds")


class Stats:
    """
    One model's totals. A time or a sample counts once the device has got there, so reading never waits for it.

    A `reader` is any object that resets the totals for itself alone, so that a script's own resets are undisturbed.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._intervals: deque[tuple[str, Timestamp, Timestamp]] = deque()
        self._samples: deque[HostCopy] = deque()
        self._at_reset: WeakKeyDictionary[object, dict[str, float]] = WeakKeyDictionary()
        self._waits: WeakKeyDictionary[object, list[tuple[Timestamp, Timestamp]]] = WeakKeyDictionary()
        self.squared_error = self.squared_gradient = self.worst_tensor_error = 0.0
        self.auto_bits: int | None = None

    def add(self, name: str, amount: float) -> None:
        with self._lock:
            self._totals[name] += amount

    def count_bytes(self, within_node: float, between_nodes: float) -> None:
        with self._lock:
            self._totals["bytes_within_node"] += within_node
            self._totals["bytes_between_nodes"] += between_nodes

    def count_plain(self, amount: float, share_between_nodes: float) -> None:
        """Counts bytes that would have been sent without a hook."""
        self.add("bytes_plain_ddp", amount)
        self.add("plain_between_nodes", amount * share_between_nodes)

    def add_interval(self, name: str, start: Timestamp, end: Timestamp) -> None:
        self._intervals.append((f"{name}_seconds", start, end))

    def add_wait(self, start: Timestamp, end: Timestamp) -> None:
        """Counts a time in which training waited for other ranks."""
        self.add_interval("wait", start, end)
        with self._lock:
            for waits in self._waits.values():
                waits.append((start, end))
            # They would otherwise pile up until someone asks.
            self._take_in()

    def take_waits(self, reader: object) -> list[tuple[Timestamp, Timestamp]]:
        """The waits since `reader` last asked, whether or not the device has got there."""
        with self._lock:
            waits, self._waits[reader] = self._waits.get(reader, []), []
            return waits

    def add_error_sample(self, figures: torch.Tensor) -> None:
        self._samples.append(HostCopy(figures))

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Adds the block's time on the device to the total `name`."""
        start = Timestamp(self._device)
        with profiler_range(name):
            yield
        self.add_interval(name, start, Timestamp(self._device))

    def _take_in(self) -> None:
        """Adds what the device has finished to the totals."""
        while self._intervals and self._intervals[0][2].has_passed():
            name, start, end = self._intervals.popleft()
            self._totals[name] += end.seconds_since(start)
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
    summary["compression_ratio"] = _ratio(summary["bytes_plain_ddp"], summary["bytes_sent"])
    plain_between = sum(total["plain_between_nodes"] for total in totals)
    summary["compression_ratio_between_nodes"] = _ratio(plain_between, summary["bytes_between_nodes"])
    summary.update({name: float(sum(total[name] for total in totals)) for name in _TIMES})
    gradient = sum(stats.squared_gradient for stats in models)
    summary["relative_error"] = math.sqrt(sum(stats.squared_error for stats in models) / gradient) if gradient else 0.0
    summary["worst_tensor_error"] = max((stats.worst_tensor_error for stats in models), default=0.0)
    if bits := [stats.auto_bits for stats in models if stats.auto_bits is not None]:
        summary["auto_bits"] = min(bits)
    return summary
