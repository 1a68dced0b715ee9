"""
FSDP2 with 4-bit gradients and 8-bit weights, in the ordinary loop. The script knows of neither:

    accelerate launch --cpu --use_fsdp --num_processes 2 \
        --ddp_comm_hook int4 --ddp_comm_state_option weights=int8 examples/fsdp2.py
"""

import torch
from torch import nn

from accelerate import Accelerator, FullyShardedDataParallelPlugin


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.layers(hidden)


def main() -> None:
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["Block"],
        reshard_after_forward=True,
    )
    accelerator = Accelerator(fsdp_plugin=plugin)
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block(), nn.Linear(128, 128))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.003))

    torch.manual_seed(accelerator.process_index)
    losses = []
    for _ in range(60):
        inputs = torch.randn(128, 128, device=accelerator.device)
        loss = nn.functional.mse_loss(model(inputs), inputs.flip(1))
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    ratio = accelerator.comm_stats()["compression_ratio"]
    accelerator.print(
        f"Loss went from {losses[0]:.2f} to {losses[-1]:.2f}. {ratio:.1f}x fewer bytes than plain FSDP2."
    )
    accelerator.end_training()


if __name__ == "__main__":
    main()
