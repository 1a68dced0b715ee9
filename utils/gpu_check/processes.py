"""Starts a step's processes, and ends them in time."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path


# NCCL refuses two ranks on one GPU only if it takes them for one host, so each poses as its own, on loopback.
_SHARING_A_GPU = {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}


def rank_variables(layout: str, gpus: int) -> list[dict[str, str]]:
    """The environment of each rank. `layout` has a letter for each, which names its machine."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared.update(WORLD_SIZE=str(len(layout)), LOCAL_WORLD_SIZE=str(len(layout)), OMP_NUM_THREADS="1")
    shared.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", ACCELERATE_USE_CPU=str(not gpus))
    ranks = []
    for rank, machine in enumerate(layout):
        own = {"RANK": str(rank), "LOCAL_RANK": str(rank % (gpus or len(layout))), "ACCELERATE_DDP_NODE": machine}
        sharing = {**_SHARING_A_GPU, "NCCL_HOSTID": f"rank{rank}"} if 0 < gpus < len(layout) else {}
        ranks.append({**shared, **own, **sharing})
    return ranks


def run_step(task: str, arguments: Sequence[object], variables: Sequence[Mapping[str, str]], seconds: float) -> dict:
    """Runs a task of `worker` in a process for each of `variables`. Returns how it went, with the first's result."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        processes = []
        try:
            for index, own in enumerate(variables):
                command = [sys.executable, "-m", "gpu_check.worker", task, json.dumps(arguments), f"{index}.json"]
                with open(Path(folder, f"{index}.log"), "w") as log:
                    processes.append(
                        subprocess.Popen(
                            command, cwd=folder, env={**os.environ, **own}, stdout=log, stderr=log, process_group=0
                        )
                    )
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                if time.monotonic() > start + seconds:
                    # Each then prints where its threads are.
                    for process in processes:
                        process.send_signal(signal.SIGUSR1)
                    time.sleep(0.5)
                    break
                time.sleep(0.1)
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        outcome: dict = {"passed": set(codes) == {0}, "seconds": round(time.monotonic() - start, 1)}
        if outcome["passed"]:
            outcome.update(json.loads(Path(folder, "0.json").read_text()))
        else:
            failed = next((index for index, code in enumerate(codes) if code), 0)
            cause = f"process {failed} ended with status {codes[failed]}" if any(codes) else "it ran out of time"
            logs = [Path(folder, f"{index}.log").read_text(errors="replace")[-6000:] for index in range(len(codes))]
            outcome.update(error=cause, output=logs[failed], all_outputs=logs)
    return outcome
