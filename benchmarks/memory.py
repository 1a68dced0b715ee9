"""Peak memory and codec time as the model grows, and the sharded optimizer's balance."""

import re
import resource
import subprocess
import sys
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from cluster import make_accelerator, run_ranks
from codec_speed import CODECS, WIDTHS
from network import Hosts
from speed import make_case
from timing import TrainingLoop

from accelerate.comm_hooks.features.bench.workload import gpt_workload


HOOKS = ("no", "fp16", "bf16", "int8", "int4", "int2", "int1", "power_sgd", "batched_power_sgd")
# glibc then returns large blocks at once, so that the resident size follows what is in use.
EAGER_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "131072"}
_LOAD_KERNELS = """
import pathlib, torch
from accelerate.comm_hooks.features.quantization.kernels import kernels_for

for load in (lambda: None, lambda: kernels_for(torch.device("cpu"))):
    load()
    print(pathlib.Path("/proc/self/statm").read_text().split()[1])
"""


def peak_resident_bytes() -> int:
    """This process's peak resident size. `ru_maxrss` would not do: it starts at the peak of the parent."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def peak_of(name: str, width: int) -> dict[str, float]:
    """That of the largest rank. Every case has numba loaded, whose size does not depend on the model."""
    run = TrainingLoop(make_case(name), gpt_workload(width), make_accelerator)
    for _ in range(4):
        run.step()
    gradients = sum(parameter.nbytes for parameter in run.model.parameters())
    peak = torch.tensor(peak_resident_bytes())
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return {"peak": peak.item(), "gradients": gradients}


def codec_time(name: str) -> dict[str, float]:
    """Nanoseconds an element, encoding and decoding. The sizes take turns, so that a drift falls on both."""
    runs = {
        size: TrainingLoop(make_case(name), gpt_workload(width), make_accelerator) for size, width in WIDTHS.items()
    }
    times: dict[str, list[float]] = {size: [] for size in runs}
    for _ in range(7):
        for size, run in runs.items():
            run.step()
            stats = run.accelerator.comm_stats(reset=True)
            elements = sum(parameter.numel() for parameter in run.model.parameters())
            times[size].append(1e9 * (stats["encode_seconds"] + stats["decode_seconds"]) / elements)
    return {size: median(each[2:]) for size, each in times.items()}


def codec_times() -> dict:
    return {name: codec_time(name) for name in CODECS}


def state_shares() -> dict[str, float]:
    """The largest rank's optimizer state, over an even share of the whole."""
    shares = {}
    for name in ("reference", "one_embedding"):
        accelerator = make_accelerator({"shard_optimizer": True})
        model = gpt_workload()(accelerator.device)[0]
        if name == "one_embedding":
            model.tokens = torch.nn.Embedding(100_003, 384)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))
        accelerator.backward(model(torch.zeros(1, 65, dtype=torch.long)))
        optimizer.step()
        held = torch.tensor([sum(value.nbytes for state in optimizer.state.values() for value in state.values())])
        whole = 2 * sum(parameter.nbytes for parameter in model.parameters())
        shares[name] = accelerator.gather(held).max().item() * accelerator.num_processes / whole
    return shares


def numba_megabytes() -> float:
    """What loading the fused kernels adds to a process's resident size."""
    printed = subprocess.check_output([sys.executable, "-c", _LOAD_KERNELS])
    before, after = map(int, printed.split())
    return (after - before) * resource.getpagesize() / 1e6


def measure_memory(hosts: Hosts) -> dict:
    hosts.shape(None)
    extra = {}
    for size, width in WIDTHS.items():
        runs = {name: run_ranks(hosts, peak_of, name, width, environment=EAGER_MALLOC) for name in HOOKS}
        extra[size] = {name: (run["peak"] - runs["no"]["peak"]) / run["gradients"] for name, run in runs.items()}
    return {
        "extra_over_gradients": extra,
        "numba_mb": numba_megabytes(),
        "codec_ns_per_element": run_ranks(hosts, codec_times),
        "state_over_even_share": {
            str(ranks): run_ranks(hosts, state_shares, ranks=ranks, nodes=1) for ranks in (2, 3)
        },
    }
