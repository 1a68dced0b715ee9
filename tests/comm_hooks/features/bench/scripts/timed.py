"""A script for `comm-bench`, with a flag that shares its name with one of that command's."""

import argparse
import atexit
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from accelerate import Accelerator


parser = argparse.ArgumentParser()
parser.add_argument("--json", default="", help="what goes wrong")
fault = parser.parse_args().json
atexit.register(Path("saved at exit").touch)
signal.signal(signal.SIGINT, lambda *_: Path("saved on a signal").touch())

accelerator = Accelerator(gradient_accumulation_steps=2, comm_hook="int8" if fault == "fixed" else None)
model = torch.nn.Linear(100, 100, device=accelerator.device)
optimizer = torch.optim.AdamW(model.parameters())
if fault != "unprepared":
    model, optimizer = accelerator.prepare(model, optimizer)
torch.save(fault, "weights.pt")
if fault == "crash" and accelerator.process_index == 1:
    raise KeyError("no luck")
if fault == "hang":
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path(os.environ["TMPDIR"], f"waiting {accelerator.process_index}").touch()
    time.sleep(600)
for _ in range(1 if fault == "short" else 40):
    with accelerator.accumulate(model):
        accelerator.backward(model(torch.randn(4, 100, device=accelerator.device)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    assert fault == "unprepared" or not accelerator.sync_gradients, "the step has returned"
