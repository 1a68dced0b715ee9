"""
A plain PyTorch loop with no Accelerator. It trains under PowerSGD, and resumes from OUTPUT if it finds a checkpoint.

    torchrun --nproc_per_node 2 examples/plain_ddp.py OUTPUT [STEPS]
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from accelerate.comm_hooks import all_reduce, attach


def main(output: str, steps: str = "20") -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    handle = attach(model, "power_sgd", comm_state_option={"matrix_approximation_rank": 4, "start_powerSGD_iter": 2})

    path, first_step = Path(output, "checkpoint.pt"), 0
    if path.exists():
        saved = torch.load(path, map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        handle.load_state_dict(saved["hook"])
        first_step = saved["step"]

    for step in range(first_step, int(steps)):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        inputs = torch.randn(64, 64).to(device)
        loss = nn.functional.mse_loss(model(inputs), inputs.flip(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    all_reduce([mean_loss := loss.detach()], "no")
    if dist.get_rank() == 0:
        states = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "hook": handle.state_dict()}
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({**states, "step": int(steps)}, path)
        print(f"The loss is {mean_loss:.3f}, with {handle.stats()['compression_ratio']:.1f}x fewer bytes.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
