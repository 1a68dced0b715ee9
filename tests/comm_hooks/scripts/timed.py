"""A script for `comm-bench`, with flags that share their names with its own."""

import argparse
import atexit
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from accelerate import Accelerator


parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=7)
parser.add_argument("--json", default="", help="what goes wrong")
arguments = parser.parse_args()
fault = arguments.json
atexit.register(Path("saved at exit").touch)

accelerator = Accelerator(gradient_accumulation_steps=2, comm_hook="int8" if fault == "fixed" else None)
model = torch.nn.Linear(100, 100, device=accelerator.device)
optimizer = torch.optim.SGD(model.parameters())
if fault != "unprepared":
    model, optimizer = accelerator.prepare(model, optimizer)
if fault == "recompiles":
    model = torch.compile(model, backend="aot_eager", dynamic=False)
hook = os.environ["ACCELERATE_DDP_COMM_HOOK"]
try:
    for batch in range(2 * arguments.steps):
        if batch == 3 and accelerator.process_index == 1 and fault in ("crash", hook):
            raise KeyError("no luck")
        if fault == "hang":
            helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            Path(f"waiting {os.getpid()} {helper.pid}").touch()
            time.sleep(600)
        # In the fifth step the shape changes on one rank, so a compiled model compiles again there.
        rows = 4 + (batch >= 9 and accelerator.process_index == 1)
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.randn(rows, 100, device=accelerator.device)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
finally:
    Path("saved").touch()
