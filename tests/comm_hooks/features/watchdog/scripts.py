"""What the machines of a `Cluster` run."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.comm_hooks import attach
from accelerate.comm_hooks.config.parsing import FIELDS
from accelerate.comm_hooks.features.watchdog import monitor, start
from accelerate.commands.launch import launch_command, launch_command_parser

from .cluster import MAIN, PORT


# A setting that leaves the gradients to plain DDP. In the patch series, the report comes after the watchdog.
_FIELD, _VALUE = ("comm_report", True) if "comm_report" in FIELDS else ("stall_timeout", 600)
NO_HOOK, NO_HOOK_FLAG = {_FIELD: _VALUE}, f"--ddp_{_FIELD}={_VALUE}"


def sleep():
    time.sleep(600)


SLEEP_LINE = sleep.__code__.co_firstlineno + 1


def die():
    signal.raise_signal(signal.SIGKILL)


def leave():
    sys.exit(0)


def fail():
    raise ValueError("a bad batch")


def pause():
    """Waits for the test to make the file `go`."""
    print("PAUSED")
    while not Path("go").exists():
        time.sleep(0.02)


def train(fields, mishaps, kind="DDP", patience=None, width=64):
    """Takes ten steps. After five, each rank calls its function in `mishaps`."""
    monitor.PATIENCE_SECONDS = start.PATIENCE_SECONDS = patience or 60
    model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Linear(width, width))
    if kind == "attach":
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        attach(model, **fields)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
    else:
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2) if kind == "FSDP2" else None
        accelerator = Accelerator(cpu=True, comm_hook=fields, fsdp_plugin=plugin)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
    for step in range(10):
        if step == 5:
            mishaps.get(dist.get_rank(), lambda: None)()
        model(torch.randn(8, width)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    print("TRAINED")


SCRIPT = """\
import os, signal, time, torch
from accelerate import Accelerator

accelerator, model = Accelerator(), torch.nn.Linear(64, 64)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
for step in range(10):
    if step == 5 and "FREEZES" in os.environ:
        signal.raise_signal(signal.SIGSTOP)
    if step == 5 and "SLEEPS" in os.environ:
        print("ASLEEP", flush=True)
        time.sleep(600)
    accelerator.backward(model(torch.randn(8, 64)).sum())
    optimizer.step()
print("TRAINED", flush=True)
"""


def launch(machine_rank, flags="--ddp_comm_hook fp16", machines=2, main=MAIN, patience=60):
    """Runs `accelerate launch` on `SCRIPT`."""
    start.PATIENCE_SECONDS = patience
    Path(script := f"train{os.getpid()}.py").write_text(SCRIPT)
    words = (
        f"--cpu --num_machines {machines} --num_processes {machines} --machine_rank {machine_rank} "
        f"--main_process_ip {main} --main_process_port {PORT} {flags} {script}"
    )
    launch_command(launch_command_parser().parse_args(words.split()))
