"""Rank 1 ends as `sys.argv[1]` says. The ranks are real processes, since a forked one ends by another route."""

import os
import sys
import time

import torch

from accelerate import Accelerator


def main(how, folder):
    accelerator = Accelerator(cpu=True, comm_hook={"comm_hook": "power_sgd", "shard_optimizer": True})
    model = torch.nn.Linear(64, 64)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    accelerator.backward(model(torch.ones(64)).sum())
    optimizer.step()
    if accelerator.is_main_process:
        # Beyond the grace that a failing rank gives.
        time.sleep(600 if how == "fail" else 4)
        accelerator.save_state(folder)
    elif how == "interrupt":
        accelerator.save_state(folder)
    if how == "interrupt":
        raise KeyboardInterrupt
    return 7 if how == "fail" else 0


class Witness:
    """Leaves a folder each time that it is destroyed, by any process."""

    def __del__(self, mkdir=os.mkdir, getpid=os.getpid, folder=sys.argv[2]):
        mkdir(f"{folder}/destroyed_by_{getpid()}")


witness = Witness()
print("buffered")
raise SystemExit(main(*sys.argv[1:]))
