"""The hooks under FSDP2, beside plain FSDP2 and its own bfloat16 policy: bytes, step time, memory and loss."""

import contextlib
import io
from functools import partial

import torch
import torch.distributed as dist
from cluster import run_ranks
from loss import train_gpt_under
from memory import EAGER_MALLOC, peak_resident_bytes
from network import Hosts, sent_bytes, shape
from timing import Case, Measurement, TrainingLoop, take_turns
from torch.distributed.fsdp import MixedPrecisionPolicy

from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.comm_hooks.features.bench.workload import gpt_workload
from accelerate.comm_hooks.features.quantization.kernels import kernels_for


BOTH = "int4+weights"
# Each case's fields, and the type of its mixed-precision policy.
CASES: dict[str, tuple[dict, torch.dtype | None]] = {
    "no": ({}, None),
    "bfloat16": ({}, torch.bfloat16),
    "int4": ({"comm_hook": "int4"}, None),
    BOTH: ({"comm_hook": "int4", "comm_state_option": {"weights": "int8"}}, None),
}
_SEEDS = 3
_MEMORY_WIDTH, _MEMORY_LAYERS = 768, (3, 12)


def make_sharding_accelerator(dtype: torch.dtype | None, fields: dict) -> Accelerator:
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["_Block"],
        reshard_after_forward=True,
        mixed_precision_policy=MixedPrecisionPolicy(dtype, dtype),
    )
    accelerator = Accelerator(cpu=True, comm_hook=fields, fsdp_plugin=plugin)
    # A process's `Accelerator`s share one state, which has the plugin of the first.
    accelerator.state.fsdp_plugin = plugin
    return accelerator


def time_cases(mbit: int) -> dict:
    """The link is shaped only after the warm-up."""
    measurements = [
        Measurement(Case(name, fields), gpt_workload(), partial(make_sharding_accelerator, dtype), sent_bytes)
        for name, (fields, dtype) in CASES.items()
    ]
    shape(mbit)
    rows = take_turns(measurements, 10, 8)
    assert not any(row["error"] for row in rows), rows
    return {row["hook"]: {key: row[key] for key in ("step_ms", "spread_ms", "bytes_per_step")} for row in rows}  # type: ignore[literal-required]


def measure_fsdp2_speed(hosts: Hosts) -> dict:
    results = {}
    for mbit in (100, 1000):
        hosts.shape(None)
        results[str(mbit)] = run_ranks(hosts, time_cases, mbit)
    return results


def peak_of(name: str, layers: int) -> dict[str, float]:
    """That of the larger rank. Every case has numba loaded, whose size does not depend on the model."""
    kernels_for(torch.device("cpu"))
    case, workload = Case(name, CASES[name][0]), gpt_workload(_MEMORY_WIDTH, layers, batch_size=1)
    run = TrainingLoop(case, workload, partial(make_sharding_accelerator, None))
    # Building the whole model, before it is sharded, would otherwise set the peak.
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    for _ in range(3):
        run.step()
    peak = torch.tensor(peak_resident_bytes())
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return {"peak": peak.item(), "unit": sum(4 * parameter.numel() for parameter in run.model.blocks[0].parameters())}


def measure_fsdp2_memory(hosts: Hosts) -> dict:
    """By layers and case, the peak beyond plain FSDP2's, in units."""
    hosts.shape(None)
    extra = {}
    for layers in _MEMORY_LAYERS:
        plain, *runs = (run_ranks(hosts, peak_of, n, layers, environment=EAGER_MALLOC) for n in ("no", "int4", BOTH))
        extra[str(layers)] = {n: (run["peak"] - plain["peak"]) / run["unit"] for n, run in zip(("int4", BOTH), runs)}
    return extra


def train_cases() -> dict:
    def loss_of(name: str, seed: int) -> float:
        fields, dtype = CASES[name]
        with contextlib.redirect_stdout(io.StringIO()):
            return train_gpt_under(make_sharding_accelerator(dtype, fields), seed)["loss"]

    return {name: {"loss": [loss_of(name, seed) for seed in range(_SEEDS)]} for name in CASES}


def measure_fsdp2_loss(hosts: Hosts) -> dict:
    hosts.shape(None)
    return run_ranks(hosts, train_cases)
