"""Step time and bytes on the reference workload, beside the floor, plain DDP and torch's own tools."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import torch
import torch.distributed as dist
from cluster import make_accelerator, run_ranks
from codec_speed import CODECS, encoded_bytes
from loss import SHARDED_WEIGHTS
from network import Hosts, sent_bytes, shape
from timing import (
    FLOOR,
    PLAIN,
    Case,
    Measurement,
    TrainingLoop,
    hook_case,
    take_turns,
)
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer

from accelerate.comm_hooks.config.table import HOOKS
from accelerate.comm_hooks.features.bench.workload import gpt_workload


OURS = [name for name in HOOKS if name != "no"]
PEERS = ["floor", "no", "torch_fp16", "torch_power_sgd"]
SHARDED = ["torch_zero", "shard_optimizer", "shard_gradients", "shard_gradients+int8"]
# Mbit/s, with what is measured there.
LINKS = {100: PEERS + OURS, 1000: PEERS[:3] + OURS, None: [*PEERS[:3], *OURS[:5], "power_sgd"]}


def make_case(name: str) -> Case:
    """`hook/value` sets the option `within_node`, and `hook every N [option=value]` takes only local steps."""
    if name in SHARDED_WEIGHTS:
        return Case(name, SHARDED_WEIGHTS[name])
    if " every " in name:
        hook, _, period, *pairs = name.split()
        given = {"start_localSGD_iter": "0"} | dict(pair.split("=") for pair in pairs)
        return Case(name, {"comm_hook": hook, "sync_every": period, "comm_state_option": given})
    if "/" in name:
        hook, within_node = name.split("/")
        case = make_case(hook)
        options = {**case.fields.get("comm_state_option", {}), "within_node": within_node}
        return replace(case, name=name, fields={**case.fields, "comm_state_option": options})
    if name == "torch_power_sgd":
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
        # With more than one bucket it deadlocks.
        return Case(name, {"comm_hook": powerSGD_hook.powerSGD_hook, "comm_state": state, "bucket_cap_mb": 1000})
    others = [
        FLOOR,
        PLAIN,
        Case("torch_fp16", {"comm_hook": default_hooks.fp16_compress_hook}),
        Case("torch_zero", wrap_optimizer=_torch_zero),
        Case("shard_optimizer", {"shard_optimizer": True}),
        Case("shard_gradients", {"shard_gradients": True}),
        Case("shard_gradients+int8", {"shard_gradients": True, "comm_hook": "int8"}),
    ]
    return next((case for case in others if case.name == name), hook_case(name))


def _torch_zero(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    return ZeroRedundancyOptimizer(optimizer.param_groups[0]["params"], torch.optim.AdamW, lr=3e-4, fused=True)


def time_cases(names: list[str], steps: int, seconds: float = 12, sizes: Sequence[int] = (), mbit: int = 0) -> dict:
    """With `mbit`, the link is shaped only once the models are prepared, which sends their weights."""
    measurements = [Measurement(make_case(name), gpt_workload(*sizes), make_accelerator, sent_bytes) for name in names]
    if mbit and os.environ["LOCAL_RANK"] == "0":
        shape(mbit)
    rows = take_turns(measurements, steps, seconds)
    assert not any(row["error"] for row in rows), rows
    return dict(zip(names, rows))


def measure_speed(hosts: Hosts) -> dict:
    results = {}
    for mbit, names in LINKS.items():
        hosts.shape(mbit)
        results[str(mbit or "unshaped")] = run_ranks(hosts, time_cases, names, 20, 8)
    return results


def measure_sharding(hosts: Hosts) -> dict:
    hosts.shape(1000)
    return run_ranks(hosts, time_cases, ["no", *SHARDED], 30)


def measure_fast_link(hosts: Hosts) -> dict:
    """`auto` must be within 3% of plain DDP, which takes more steps to tell."""
    hosts.shape(None)
    return run_ranks(hosts, time_cases, ["no", "auto"], 100, math.inf)


def measure_small_gpt(hosts: Hosts) -> dict:
    """The step of the model whose loss is measured, for the time to a loss."""
    results = {}
    for mbit in (10, 100, 1000):
        hosts.shape(mbit)
        rows = run_ranks(hosts, time_cases, ["no", *CODECS], 50, 3, (128, 3, 8))
        results[str(mbit)] = {name: row["step_ms"] for name, row in rows.items()}
    return results


def drop_the_link() -> dict:
    """Counts the steps from the drop until `auto` has settled again."""
    run = TrainingLoop(hook_case("auto"), gpt_workload(), make_accelerator)
    for _ in range(40):
        run.step()
    before = run.accelerator.comm_stats()["auto_bits"]
    shape(100)
    bits: list[float] = []
    while len(bits) < 150 and not (0 in bits and bits[-1]):
        run.step()
        bits.append(run.accelerator.comm_stats()["auto_bits"])
    step_ms = 1000 * median(run.step() for _ in range(5))
    return {"bits_before": before, "bits_after": bits[-1], "steps": len(bits), "step_ms": step_ms}


def measure_recovery(hosts: Hosts) -> dict:
    hosts.shape(None)
    return run_ranks(hosts, drop_the_link)


def count_bytes() -> dict:
    def own_share() -> int:
        """More than two ranks share one interface, so each sent an equal part of what it counted."""
        dist.barrier()
        return sent_bytes() // (1 if dist.get_world_size() == 2 else dist.get_world_size())

    workload = gpt_workload(batch_size=1)
    rows = [
        take_turns([Measurement(hook_case(name), workload, make_accelerator, own_share)], 13, math.inf)[0]
        for name in CODECS
    ]
    return {
        row["hook"]: {"bytes_per_step": row["bytes_per_step"], "gradient_error": row["gradient_error"]} for row in rows
    }


def measure_scaling(hosts: Hosts) -> dict:
    hosts.shape(None)
    results = {ranks: run_ranks(hosts, count_bytes, ranks=ranks, nodes=1 + (ranks == 2)) for ranks in (2, 4, 8)}
    for ranks, rows in results.items():
        for name, row in rows.items():
            back = "int2" if name == "int1" and ranks > 2 else name
            row["over_bound"] = row["bytes_per_step"] / ((ranks - 1) / ranks * sum(map(encoded_bytes, (name, back))))
    return {str(ranks): rows for ranks, rows in results.items()}
