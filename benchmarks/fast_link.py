"""What a hook costs where the link is not the limit: `fp16` beside `bf16`, `all_reduce`, and many narrow matrices."""

import math
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
from cluster import make_accelerator, run_ranks
from fewer_bytes import ROUND_TRIP_MS
from network import Hosts, two_hosts
from speed import make_case, time_cases
from timing import Measurement, take_turns
from torch import Tensor, nn

from accelerate.comm_hooks import all_reduce
from accelerate.comm_hooks.features.bench.link import largest, seconds_of


_CPU = torch.device("cpu")


def time_all_reduce(shape: list[int], rounds: int) -> dict[str, float]:
    """Milliseconds of `all_reduce` under `int4` and of torch's all-reduce, which take turns."""
    calls: dict[str, Callable] = {"int4": lambda tensor: all_reduce([tensor], "int4"), "torch": dist.all_reduce}
    values, times = torch.randn(shape), {name: list[float]() for name in calls}
    for _ in range(rounds + 2):
        for name, call in calls.items():
            times[name].append(largest([seconds_of(partial(call, values.clone()), _CPU)], _CPU)[0])
    return {name: 1000 * median(own[2:]) for name, own in times.items()}


class _Adapted(nn.Module):
    """200 frozen layers of width 512, each with a LoRA adapter of rank 8."""

    def __init__(self) -> None:
        super().__init__()
        self.frozen = nn.Linear(512, 512, bias=False).requires_grad_(False)
        self.adapters = nn.ModuleList(
            nn.Sequential(nn.Linear(512, 8, bias=False), nn.Linear(8, 512, bias=False)) for _ in range(200)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        for adapter in self.adapters:
            hidden = hidden + 0.1 * (self.frozen(hidden) + adapter(hidden)).tanh()
        return hidden.square().mean()


def _lora_workload(device: torch.device) -> tuple:
    model, batch = _Adapted(), torch.randn(16, 512, generator=torch.Generator().manual_seed(dist.get_rank()))
    return model, torch.optim.AdamW(model.adapters.parameters(), 1e-4, fused=True), lambda prepared: prepared(batch)


def time_lora() -> dict[str, float]:
    names = ["no", "int4"]
    rows = take_turns([Measurement(make_case(name), _lora_workload, make_accelerator) for name in names], 60, math.inf)
    return {name: row["step_ms"] for name, row in zip(names, rows)}


def measure_casts(hosts: Hosts) -> dict:
    hosts.shape(1000)
    return {name: row["step_ms"] for name, row in run_ranks(hosts, time_cases, ["bf16", "fp16"], 40, 20).items()}


def measure_all_reduce(hosts: Hosts) -> dict:
    hosts.shape(None)
    results = {"16 MB": run_ranks(hosts, time_all_reduce, [2048, 2048], 40)}
    with two_hosts(ROUND_TRIP_MS) as far_apart:
        return {**results, "4 kB": run_ranks(far_apart, time_all_reduce, [32, 32], 20)}


def measure_lora(hosts: Hosts) -> dict:
    hosts.shape(None)
    return run_ranks(hosts, time_lora)
