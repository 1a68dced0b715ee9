"""Times the link between the ranks."""

import time
from collections.abc import Callable
from statistics import median

import torch
import torch.distributed as dist

from ...runtime.clock import synchronize
from ...runtime.transport import all_reduce_bytes


def largest(values: list[float], device: torch.device) -> list[float]:
    """Each value's maximum over the ranks."""
    shared = torch.tensor(values, dtype=torch.float32, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.tolist()


def seconds_of(action: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    action()
    synchronize(device)
    return time.perf_counter() - start


def measure_link(device: torch.device) -> dict[str, float]:
    """The time of a tiny all-reduce, and the rate at which a rank sends in a large one."""

    def time_all_reduce(tensor: torch.Tensor) -> float:
        return largest([seconds_of(lambda: dist.all_reduce(tensor), device)], device)[0]

    latency = median(time_all_reduce(torch.zeros(1, device=device)) for _ in range(9))
    message = torch.zeros(2**18, device=device)
    while time_all_reduce(message) < 0.15 and len(message) < 2**24:
        message = torch.zeros(4 * len(message), device=device)
    seconds = median(time_all_reduce(message) for _ in range(3))
    return {
        "latency_ms": 1000 * latency,
        "mbit_per_s": 8e-6 * all_reduce_bytes(message, dist.get_world_size()) / seconds,
    }
