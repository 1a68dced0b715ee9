"""Rank 1 ends as `sys.argv[1]` says. The ranks are real processes, since a forked one ends by another route."""

import sys
import time

import torch


original_exit = sys.exit

from accelerate import Accelerator  # noqa: E402
from accelerate.comm_hooks.runtime import state_server, stuck_ranks  # noqa: E402


def main(how, folder):
    options = "start_powerSGD_iter=0,min_compression_rate=1"
    accelerator = Accelerator(cpu=True, comm_hook={"comm_hook": "power_sgd", "comm_state_option": options})
    model = torch.nn.Linear(64, 64)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    accelerator.backward(model(torch.randn(8, 64)).square().sum())
    optimizer.step()
    assert sys.exit is original_exit
    if how == "status":
        # As on NCCL, where a rank that stays cannot make a peer's collective fail.
        state_server.hang_up_where_gloo, stuck_ranks._STUCK_SECONDS = lambda groups: None, 1
        if not accelerator.is_main_process:
            return 7
        accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        # Beyond the grace that a failing rank gives.
        time.sleep(600 if how == "fail" else 4)
        accelerator.save_state(folder)
    elif how == "interrupt":
        accelerator.save_state(folder)
    if how == "interrupt":
        raise KeyboardInterrupt
    if how == "fail":
        raise RuntimeError("the script has failed")
    return 0


sys.exit(main(*sys.argv[1:]))
