"""
ZeRO overlapped with DDP, with two parameter groups, a scheduler and clipping, in the ordinary loop.

    accelerate launch --cpu --num_processes 2 examples/sharded_optimizer.py
"""

import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from accelerate import Accelerator


def main() -> None:
    accelerator = Accelerator()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).to(accelerator.device)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    # Or a plain `torch.optim.AdamW(groups, lr=0.01)`, launched with `--ddp_shard_gradients`.
    optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, overlap_with_ddp=True, lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

    torch.manual_seed(accelerator.process_index)
    losses = []
    for _ in range(100):
        inputs = torch.randn(64, 64, device=accelerator.device)
        loss = nn.functional.mse_loss(model(inputs), inputs.flip(1))
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    if accelerator.is_main_process:
        held = sum(state["exp_avg"].numel() for state in optimizer.state.values())
        whole = sum(state["exp_avg"].numel() for state in optimizer.state_dict()["state"].values())
        print(f"Loss went from {losses[0]:.2f} to {losses[-1]:.2f}. This rank holds {held / whole:.0%} of the state.")
    accelerator.end_training()


if __name__ == "__main__":
    main()
