"""Rank 1 ends as `sys.argv[1]` says. The ranks are real processes, since a forked one ends by another route."""

import sys
import time
from contextlib import suppress

import torch

from accelerate import Accelerator


def main(how, folder):
    options = "start_powerSGD_iter=0,min_compression_rate=1"
    accelerator = Accelerator(cpu=True, comm_hook={"comm_hook": "power_sgd", "comm_state_option": options})
    model = torch.nn.Linear(64, 64)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    accelerator.backward(model(torch.randn(8, 64)).square().sum())
    optimizer.step()
    if accelerator.is_main_process:
        # Beyond the grace that a failing rank gives.
        time.sleep(600 if how == "fail" else 4)
        accelerator.save_state(folder)
    elif how == "interrupt":
        accelerator.save_state(folder)
    if how == "interrupt":
        raise KeyboardInterrupt
    # An exit that the script catches is no failure.
    with suppress(SystemExit):
        sys.exit(1)
    return 7 if how == "fail" else 0


sys.exit(main(*sys.argv[1:]))
