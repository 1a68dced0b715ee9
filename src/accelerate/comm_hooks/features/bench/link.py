"""Measures the latency and bandwidth between the ranks, and holds the timing helpers of `comm-bench`."""

import time
from collections.abc import Callable
from statistics import median

import torch
import torch.distributed as dist

from ...runtime.clock import synchronize
from ...runtime.transport import all_reduce_bytes


def largest(values: list[float], device: torch.device) -> list[float]:
    """Returns the maximum over all ranks of each element of `values`. This is a blocking all-reduce on `device`."""
    shared = torch.tensor(values, dtype=torch.float32, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.tolist()


def seconds_of(action: Callable[[], object], device: torch.device) -> float:
    """Calls `action`, waits until `device` has finished its queued work, and returns the seconds that both took."""
    start = time.perf_counter()
    action()
    synchronize(device)
    return time.perf_counter() - start


def measure_link(device: torch.device) -> dict[str, float]:
    """
    Measures the network with all-reduces on the default process group. Every rank must call this, and it blocks.

    Returns a dict with `latency_ms`, the time of an all-reduce of one number, and `mbit_per_s`, the rate at which one
    rank sends during a large all-reduce. Each all-reduce counts with the time of its slowest rank, and both figures
    use the median of several all-reduces.
    """

    def time_all_reduce(tensor: torch.Tensor) -> float:
        return largest([seconds_of(lambda: dist.all_reduce(tensor), device)], device)[0]

    latency = median(time_all_reduce(torch.zeros(1, device=device)) for _ in range(9))
    message = torch.zeros(2**18, device=device)
    # Grow the message from 1 MiB until it takes long enough to hide the latency, but not past 64 MiB.
    while time_all_reduce(message) < 0.15 and len(message) < 2**24:
        message = torch.zeros(4 * len(message), device=device)
    seconds = median(time_all_reduce(message) for _ in range(3))
    return {
        "latency_ms": 1000 * latency,
        "mbit_per_s": 8e-6 * all_reduce_bytes(message, dist.get_world_size()) / seconds,
    }
