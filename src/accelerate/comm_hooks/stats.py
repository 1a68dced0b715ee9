"""The figures behind `Accelerator.comm_stats`."""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from .runtime.clock import HostCopy, Timestamp, span


_BYTES = ("bytes_within_node", "bytes_between_nodes", "bytes_plain_ddp")
_TIMES = ("wait_seconds", "encode_seconds", "decode_seconds")


class Stats:
    """One model's totals. A time or a sample counts once the device has got there, so reading never waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._intervals: deque[tuple[str, Timestamp, Timestamp]] = deque()
        self._samples: deque[HostCopy] = deque()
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

    def add_error_sample(self, figures: torch.Tensor) -> None:
        self._samples.append(HostCopy(figures))

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Adds the block's time on the device to the total `name`."""
        start = Timestamp(self._device)
        with span(name):
            yield
        self.add_interval(name, start, Timestamp(self._device))

    def totals(self, reset: bool = False) -> defaultdict[str, float]:
        """The totals so far, after taking in what the device has finished."""
        with self._lock:
            while self._intervals and self._intervals[0][2].has_passed():
                name, start, end = self._intervals.popleft()
                self._totals[name] += end.seconds_since(start)
            while self._samples and self._samples[0].arrival.has_passed():
                error, gradient, worst = self._samples.popleft().get().tolist()
                if math.isfinite(error + gradient):
                    self.squared_error, self.squared_gradient, self.worst_tensor_error = error, gradient, worst
            totals = self._totals.copy()
            if reset:
                self._totals.clear()
            return totals


def _ratio(plain: float, sent: float) -> float:
    return plain / sent if sent else 1.0


def summarize(models: Iterable[Stats], reset: bool = False) -> dict[str, float]:
    """Adds up the models' figures under the keys of `comm_stats`."""
    models = list(models)
    totals = [stats.totals(reset) for stats in models]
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
