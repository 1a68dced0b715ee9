"""Where a step's time goes when the link is fast enough and a rank has one core: CPU time by thread."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch.distributed as dist
from cluster import make_accelerator, run_ranks
from codec_speed import CODECS
from network import Hosts
from speed import make_case
from timing import TrainingLoop

from accelerate.comm_hooks.features.bench.workload import gpt_workload
from accelerate.comm_hooks.features.quantization.kernels import numba_cpu


def seconds_by_thread() -> dict[str, float]:
    seconds = dict.fromkeys(("training", "hook", "gloo"), 0.0)
    for thread in Path("/proc/self/task").iterdir():
        is_main, is_gloo = int(thread.name) == os.getpid(), "gloo" in (thread / "comm").read_text()
        kind = "training" if is_main else "gloo" if is_gloo else "hook"
        seconds[kind] += int((thread / "schedstat").read_text().split()[0]) / 1e9
    return seconds


def profile_steps(steps: int) -> dict:
    """Median milliseconds a step. `kernels` is part of `hook`, and in `idle` no thread of this rank ran."""
    in_kernels = [0.0]

    def timed(kernel: Callable, *arguments: object) -> None:
        start = time.thread_time()
        kernel(*arguments)
        in_kernels[0] += time.thread_time() - start

    for name in ("encode", "decode"):
        setattr(numba_cpu, name, partial(timed, getattr(numba_cpu, name)))
    runs = {name: TrainingLoop(make_case(name), gpt_workload(), make_accelerator) for name in ("floor", *CODECS)}
    parts: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in runs}
    for _ in range(steps):
        for name, run in runs.items():
            dist.barrier()
            before, in_kernels[0] = seconds_by_thread(), 0.0
            step = run.step()
            busy = {kind: seconds - before[kind] for kind, seconds in seconds_by_thread().items()}
            for part, seconds in {
                "step": step,
                **busy,
                "kernels": in_kernels[0],
                "idle": step - sum(busy.values()),
            }.items():
                parts[name][part].append(1000 * seconds)
    return {name: {part: median(each[3:]) for part, each in own.items()} for name, own in parts.items()}


def measure_cpu_time(hosts: Hosts) -> dict:
    hosts.shape(1000)
    return run_ranks(hosts, profile_steps, 33)
