"""Runs a function on new ranks inside the namespaces. Run as a script, this file is one such rank."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from pkgutil import resolve_name

import torch.distributed as dist
from network import INTERFACE, Hosts

from accelerate import Accelerator, PartialState


NEWEST_PYTHON = Path(__file__).resolve().parents[1] / ".venv-newest/bin/python"


def make_accelerator(fields: dict) -> Accelerator:
    return Accelerator(cpu=True, comm_hook=fields)


def run_ranks(
    hosts: Hosts,
    function: Callable,
    *arguments: object,
    ranks: int = 2,
    nodes: int = 2,
    environment: Mapping[str, str] | None = None,
    python: str | Path = sys.executable,
) -> dict:
    """Rank 0's result. The ranks are spread evenly over `nodes` of the two hosts, and each has one thread."""
    each = ranks // nodes
    shared = {
        **os.environ,
        **(environment or {}),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(each),
        "MASTER_ADDR": hosts.first_address if nodes == 2 else "127.0.0.1",
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": INTERFACE if nodes == 2 else "lo",
        "OMP_NUM_THREADS": "1",
        "ACCELERATE_USE_CPU": "true",
        "HF_HUB_OFFLINE": "1",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "PYTHONPATH": str(Path(__file__).resolve().parents[1] / "examples")
        + os.pathsep
        + os.environ.get("PYTHONPATH", ""),
    }
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [
            python,
            __file__,
            f"{function.__module__}:{function.__name__}",
            json.dumps(arguments),
            result,
        ]
        processes = [
            subprocess.Popen(
                ["ip", "netns", "exec", hosts.namespaces[rank // each], *map(str, command)],
                env={**shared, "RANK": str(rank), "LOCAL_RANK": str(rank % each), "GROUP_RANK": str(rank // each)},
            )
            for rank in range(ranks)
        ]
        try:
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                time.sleep(0.2)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        if any(codes):
            sys.exit(f"A rank of {function.__name__} failed. Its error is above.")
        return json.loads(result.read_text())


if __name__ == "__main__":
    target, given, destination = sys.argv[1:]
    state = PartialState(cpu=True)
    assert dist.get_world_size() == int(os.environ["WORLD_SIZE"]) > 1
    outcome = resolve_name(target)(*json.loads(given))
    if state.is_main_process:
        Path(destination).write_text(json.dumps(outcome))
    dist.barrier()
    dist.destroy_process_group()
