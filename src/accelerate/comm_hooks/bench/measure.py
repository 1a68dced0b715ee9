"""Measures the link, and one way of communicating at a time."""

import contextlib
import gc
import io
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import median, quantiles
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

from ..clock import Mark
from ..link import all_reduce_bytes
from ..table import HOOKS
from .workload import Workload


WARM_UP_STEPS = 3
FEWEST_STEPS = 3
# So that PowerSGD compresses within the warm-up, at a rank that is worth using.
_LOW_RANK = {"matrix_approximation_rank": 4, "start_powerSGD_iter": 2}


@dataclass(frozen=True)
class Case:
    """
    Args:
        fields: Those of `DistributedDataParallelKwargs`.
        wrap_optimizer: Replaces the optimizer. The result is used as it is, unprepared.
    """

    name: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    wrap_optimizer: Callable[[Any], Any] | None = None


FLOOR = Case("floor", {"comm_hook": noop_hook})
PLAIN = Case("no")


def hook_case(name: str) -> Case:
    warms_up = name in HOOKS and HOOKS[name].start_option
    return Case(name, {"comm_hook": name, **({"comm_state_option": _LOW_RANK} if warms_up else {})})


def _largest(values: list[float], device: torch.device) -> list[float]:
    shared = torch.tensor(values, dtype=torch.float32, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.tolist()


def _seconds(action: Callable[[], Any], device: torch.device) -> float:
    start = time.perf_counter()
    action()
    Mark(device).wait()
    return time.perf_counter() - start


def measure_link(device: torch.device) -> dict[str, float]:
    """The time of a tiny all-reduce, and the rate at which a rank sends in a large one."""

    def time_all_reduce(tensor: torch.Tensor) -> float:
        return _largest([_seconds(lambda: dist.all_reduce(tensor), device)], device)[0]

    latency = median(time_all_reduce(torch.zeros(1, device=device)) for _ in range(9))
    message = torch.zeros(2**18, device=device)
    while time_all_reduce(message) < 0.15 and len(message) < 2**24:
        message = torch.zeros(4 * len(message), device=device)
    seconds = median(time_all_reduce(message) for _ in range(3))
    return {
        "latency_ms": 1000 * latency,
        "mbit_per_s": 8e-6 * all_reduce_bytes(message, dist.get_world_size()) / seconds,
    }


class Run:
    """One case, prepared and ready to step. `make_accelerator` takes the case's fields."""

    def __init__(self, case: Case, workload: Workload, make_accelerator: Callable[[dict], Any]) -> None:
        self.accelerator = make_accelerator(dict(case.fields))
        torch.manual_seed(0)
        model, optimizer, self._compute_loss = workload(self.accelerator.device)
        self.model = self.accelerator.prepare(model)
        self.optimizer = (case.wrap_optimizer or self.accelerator.prepare)(optimizer)

    def _step(self) -> None:
        self.accelerator.backward(self._compute_loss(self.model))
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self) -> float:
        """This rank's seconds."""
        return _seconds(self._step, self.accelerator.device)


class _HookFailed(Exception):
    pass


def _timed_step(runs: list[Run], device: torch.device, may_fail: bool) -> float:
    """The slowest rank's seconds. If one rank fails, all do, and the group stays usable."""
    seconds, reason = 0.0, ""
    try:
        seconds = runs[0].step()
    except Exception as error:
        if not may_fail:
            raise
        reason = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    if reason:
        # Closing the hook releases ranks that are waiting for this one.
        runs.clear()
        gc.collect()
    seconds, failed = _largest([seconds, bool(reason)], device)
    if failed:
        raise _HookFailed(reason or "failed on another rank")
    return seconds


def _measure(
    case: Case, runs: list[Run], steps: int, seconds: float, count_bytes: Callable[[], int] | None
) -> dict[str, Any]:
    device, may_fail = runs[0].accelerator.device, case not in (FLOOR, PLAIN)
    hook = case.fields.get("comm_hook")
    has_stats = hook in HOOKS or case.fields.get("shard_optimizer")

    def stats(reset: bool = False) -> dict[str, float]:
        return runs[0].accelerator.comm_stats(reset=reset) if has_stats else {}

    for _ in range(WARM_UP_STEPS):
        _timed_step(runs, device, may_fail)
    while stats().get("auto_bits") == 0:
        _timed_step(runs, device, may_fail)
    stats(reset=True)
    before = count_bytes() if count_bytes else 0
    times: list[float] = []
    while len(times) < min(FEWEST_STEPS, steps) or (len(times) < steps and sum(times) < seconds):
        times.append(_timed_step(runs, device, may_fail))
    low, _, high = quantiles(times, method="inclusive") if len(times) > 1 else times * 3
    figures = stats()
    gradients = [parameter for parameter in runs[0].model.parameters() if parameter.requires_grad]
    plain_bytes = sum(all_reduce_bytes(parameter, dist.get_world_size()) for parameter in gradients)
    counted = figures["bytes_sent"] / len(times) if figures else {"floor": 0, "no": plain_bytes}.get(case.name)
    return {
        "step_ms": 1000 * median(times),
        "spread_ms": 1000 * (high - low),
        "steps": len(times),
        "bytes_per_step": (count_bytes() - before) / len(times) if count_bytes else counted,
        "gradient_error": figures.get("relative_error", 0.0 if case is PLAIN else None),
        "stats": figures,
    }


def measure_case(
    case: Case,
    workload: Workload,
    make_accelerator: Callable[[dict], Any],
    steps: int,
    seconds: float,
    count_bytes: Callable[[], int] | None = None,
) -> dict[str, Any]:
    """
    Times up to `steps` steps past the warm-up, stopping early after `seconds`. Every rank must call it.

    Args:
        count_bytes: Reads a counter of bytes sent, to use instead of the hook's own count.
    """
    row = {"hook": case.name, "options": dict(case.fields.get("comm_state_option", {})), "error": None}
    gc.collect()
    try:
        # Announcements would break up the progress bar.
        with contextlib.redirect_stdout(io.StringIO()):
            return {**row, **_measure(case, [Run(case, workload, make_accelerator)], steps, seconds, count_bytes)}
    except (_HookFailed, ValueError) as error:
        if case in (FLOOR, PLAIN):
            raise
        return {**row, "error": str(error), "step_ms": None, "bytes_per_step": None}
