"""Runs the real command-line tools."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

from accelerate.commands.launch import _validate_launch_command, launch_command_parser

from .ranks import free_port


ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = Path(__file__).with_name("scripts")
ACCELERATE = [sys.executable, "-m", "accelerate.commands.accelerate_cli"]
HAS_GPUS = torch.cuda.device_count() > 1
HARDWARE = ["--multi_gpu" if HAS_GPUS else "--cpu", "--num_processes", "2"]


def torchrun(python=sys.executable):
    return [python, "-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={free_port()}"]


def launch(*flags, accelerate=ACCELERATE):
    return [*accelerate, "launch", "--main_process_port", free_port(), *flags]


def start(command, variables=None, cwd=None):
    environment = {**os.environ, **(variables or {})}
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [environment.get("PYTHONPATH"), str(SCRIPTS / "startup")])
    )
    return subprocess.Popen(
        list(map(str, command)),
        env=environment,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, succeeds=True, deadline=300):
    try:
        output = process.communicate(timeout=deadline)[0]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
    assert (process.returncode == 0) == succeeds, output
    return output


def run(command, variables=None, succeeds=True, cwd=None, deadline=300):
    return finish(start(command, variables, cwd), succeeds, deadline)


def validated(*words):
    return _validate_launch_command(launch_command_parser().parse_args(words))


def launch_arguments(text, flags, folder):
    (folder / "a.yaml").write_text(f"distributed_type: MULTI_CPU\n{text}")
    return validated("--config_file", str(folder / "a.yaml"), *flags.split(), "train.py")[0]


def both_passed(output):
    """Whether both ranks of one of the `check_*` scripts got to its end."""
    return all(f"Rank {rank} of 2 passed" in output for rank in (0, 1))
