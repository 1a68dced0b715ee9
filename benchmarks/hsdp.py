"""HSDP on two machines of two ranks, under the newest torch: bytes between them, step time, memory and loss."""

import contextlib
import io
import os
from functools import cache, partial

import torch
import torch.distributed as dist
from cluster import NEWEST_PYTHON, run_ranks
from loss import train_gpt_under
from memory import EAGER_MALLOC, peak_resident_bytes
from network import Hosts, sent_bytes, shape
from sharded_model import make_sharding_accelerator
from timing import Case, Measurement, TrainingLoop, take_turns
from torch.distributed.device_mesh import DeviceMesh

from accelerate import Accelerator
from accelerate.comm_hooks.features.bench.workload import gpt_workload
from accelerate.comm_hooks.features.quantization.kernels import kernels_for
from accelerate.parallelism_config import ParallelismConfig


_CASES: dict[str, dict] = {"no": {}, "int4": {"comm_hook": "int4"}}
_run = partial(run_ranks, ranks=4, python=NEWEST_PYTHON)


@cache
def _layout() -> tuple[ParallelismConfig, DeviceMesh]:
    config = ParallelismConfig(dp_replicate_size=2, dp_shard_size=2)
    return config, config.build_device_mesh("cpu")


def _make_accelerator(fields: dict) -> Accelerator:
    accelerator = make_sharding_accelerator(None, fields)
    accelerator.state.parallelism_config, accelerator.state.device_mesh = _layout()
    return accelerator


def time_cases() -> dict:
    measurements = [Measurement(Case(*case), gpt_workload(), _make_accelerator, sent_bytes) for case in _CASES.items()]
    if os.environ["LOCAL_RANK"] == "0":
        shape(100)
    return {row["hook"]: row for row in take_turns(measurements, 10, 15)}


def peak_of(name: str) -> dict[str, float]:
    """That of the largest rank. Both cases have numba loaded."""
    kernels_for(torch.device("cpu"))
    run = TrainingLoop(Case(name, _CASES[name]), gpt_workload(batch_size=1), _make_accelerator)
    for _ in range(3):
        run.step()
    dist.all_reduce(peak := torch.tensor(peak_resident_bytes()), dist.ReduceOp.MAX)
    return {"peak": peak.item(), "gradients": sum(4 * parameter.numel() for parameter in run.model.parameters())}


def measure_hsdp(hosts: Hosts) -> dict:
    hosts.shape(None)
    # First, to warm the page cache. A rank that reads torch's libraries from disk keeps 18 MB less resident.
    speed = _run(hosts, time_cases)
    hosts.shape(None)
    plain, ours = (_run(hosts, peak_of, name, environment=EAGER_MALLOC) for name in _CASES)
    return {"speed": speed, "extra_memory": (ours["peak"] - plain["peak"]) / ours["gradients"]}


def train_cases() -> dict:
    def loss_of(fields: dict, seed: int) -> float:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            loss = train_gpt_under(_make_accelerator(fields), seed)["loss"]
        assert not fields or dist.get_rank() or "between replicas" in printed.getvalue()
        return loss

    return {name: {"loss": [loss_of(fields, seed) for seed in range(3)]} for name, fields in _CASES.items()}


def measure_hsdp_loss(hosts: Hosts) -> dict:
    hosts.shape(None)
    return _run(hosts, train_cases)
