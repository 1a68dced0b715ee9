"""One process of a step: `python -m gpu_check.worker TASK ARGUMENTS RESULT`."""

import faulthandler
import json
import os
import platform
import signal
import sys
from collections.abc import Callable
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

import accelerate
from accelerate.comm_hooks.features.fsdp2.fsdp_internals import takes_custom_all_reduce, takes_custom_collectives
from accelerate.comm_hooks.features.quantization.kernels import describe_kernels, use_triton_on_cpus
from accelerate.comm_hooks.runtime.stats import Stats
from accelerate.test_utils.scripts import check_comm_hooks, check_fsdp2_hooks

from .capture import check_capture
from .kernels import compare
from .speed import time_codecs
from .training import count_launches, train_and_compare


def describe(rehearses: bool) -> dict:
    assert "+commhooks" in accelerate.__version__, f"stock accelerate was imported from {accelerate.__file__}"
    if not (rehearses or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} finds no GPU. `run --rehearse` takes the same steps on CPUs.")
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    versions = {"accelerate": accelerate.__version__, "torch": torch.__version__, "python": platform.python_version()}
    return {**versions, "gpus": len(names), "devices": names, "installed_in": str(Path(accelerate.__file__).parent)}


def greet(backend: str) -> dict:
    """Joins the other ranks, and sees that a sum arrives."""
    on_gpu = os.environ["ACCELERATE_USE_CPU"] == "False"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend, timeout=timedelta(seconds=120))
    dist.all_reduce(total := torch.ones(1, device="cuda" if on_gpu else "cpu"))
    assert total.item() == dist.get_world_size()
    return {"backend": backend, "ranks": dist.get_world_size(), "kernels": describe_kernels(total.device)}


def cluster(backend: str, hooks: list[str]) -> dict:
    found = greet(backend)
    check_comm_hooks.main(["--hooks", *hooks])
    return {**found, "hooks": hooks}


def fsdp2(backend: str, hooks: list[str], replicas: int) -> dict:
    found = greet(backend)
    if not (takes_custom_all_reduce() if replicas > 1 else takes_custom_collectives()):
        return {**found, "hooks": [], "skipped": f"this needs torch {'2.16' if replicas > 1 else '2.9'}"}
    check_fsdp2_hooks.main(["--hooks", *hooks, "--replicas", str(replicas)])
    return {**found, "hooks": hooks}


def capture(backend: str) -> dict:
    # torch's recipe for capturing DDP asks for this.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    return {**greet(backend), **check_capture(backend, os.environ["ACCELERATE_USE_CPU"] == "False")}


def train(backend: str, steps: int) -> dict:
    return {**greet(backend), "held_out_loss": train_and_compare(steps), "backward": count_launches(backend)}


def _counting(function: Callable, counts: dict[str, int]) -> Callable:
    def counted(*arguments: object) -> object:
        counts["collectives"] += 1
        return function(*arguments)

    return counted


TASKS: dict[str, Callable[..., dict]] = {
    "describe": describe,
    "compare": compare,
    "greet": greet,
    "cluster": cluster,
    "fsdp2": fsdp2,
    "capture": capture,
    "train": train,
    "time": time_codecs,
}

if __name__ == "__main__":
    task, arguments, result = sys.argv[1:]
    faulthandler.register(signal.SIGUSR1)
    use_triton_on_cpus("TRITON_INTERPRET" in os.environ and find_spec("triton") is not None)
    # Each of a hook's collectives counts its bytes, and the default group counts all others. Some are counted twice.
    counts = {"collectives": 0}
    with (
        patch.object(Stats, "count_bytes", _counting(Stats.count_bytes, counts)),
        # The checks end by destroying the group, and its count with it.
        patch.object(dist, "destroy_process_group"),
    ):
        found = TASKS[task](*json.loads(arguments))
    if dist.group.WORLD is not None:
        counts["collectives"] += dist.group.WORLD._get_sequence_number_for_group()  # type: ignore[attr-defined]
    Path(result).write_text(json.dumps({**found, **counts}))
    if dist.is_initialized():
        dist.destroy_process_group()
