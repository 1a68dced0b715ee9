"""
Trains a small GPT on two ranks. Nothing here names a hook: the launcher's config file does.

    accelerate launch --config_file examples/demo.yaml examples/demo.py [--text FILE]
"""

import argparse
import sys

import torch
from corpus import byte_windows
from torch import Tensor, nn

from accelerate import Accelerator
from accelerate.utils import tqdm


CONTEXT, BATCH_SIZE, WIDTH, LAYERS = 64, 16, 128, 3


class GPT(nn.Module):
    """Takes `[batch, CONTEXT + 1]` bytes, and returns the loss of predicting each from those before it."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, nn.GELU(), batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.tokens(text[:, :-1]) + self.positions
        future = nn.Transformer.generate_square_subsequent_mask(CONTEXT, text.device)
        for block in self.blocks:
            hidden = block(hidden, future, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1).float(), text[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small GPT, and reports its loss and the bytes sent.")
    parser.add_argument("--text", help="a file to train on, instead of Python's language reference")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--check", action="store_true", help="check the other flags, and do not train")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        train, held_out = byte_windows(CONTEXT + 1, arguments.text)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot train on --text {arguments.text}: {error}")
    if arguments.check:
        return

    accelerator = Accelerator()
    if accelerator.num_processes == 1:
        sys.exit(
            "One process sends nothing. Run `accelerate launch --config_file examples/demo.yaml examples/demo.py`."
        )
    torch.manual_seed(0)
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 30, 1 - n / arguments.steps))
    model, optimizer = accelerator.prepare(model, optimizer)

    def held_out_loss() -> float:
        with torch.no_grad():
            return accelerator.unwrap_model(model)(held_out[:512].to(accelerator.device)).item()

    first_loss = held_out_loss()
    generator = torch.Generator().manual_seed(accelerator.process_index)
    for _ in (progress := tqdm(range(arguments.steps), desc=f"Training on {accelerator.num_processes} ranks")):
        loss = model(train[torch.randint(len(train), (BATCH_SIZE,), generator=generator)].to(accelerator.device))
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    accelerator.print(f"Held-out loss: {held_out_loss():.3f} nats a byte, down from {first_loss:.3f}.")
    stats = accelerator.comm_stats()
    sent, saved = stats["bytes_sent"] / 1e6, (stats["bytes_plain_ddp"] - stats["bytes_sent"]) / 1e6
    accelerator.print(
        f"Each rank sent {sent:.1f} MB and saved {saved:.1f} MB: {stats['compression_ratio']:.1f}x fewer."
    )
    accelerator.end_training()


if __name__ == "__main__":
    main()
