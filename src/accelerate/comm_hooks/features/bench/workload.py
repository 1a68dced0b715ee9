"""The script that `comm-bench` times if it is given none. It trains a small GPT, or the model of `--workload`."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name

import torch
import torch.distributed as dist
from torch import Tensor, nn


# Takes the device. Returns a new model, its optimizer, and a function from the prepared model to one batch's loss.
Workload = Callable[[torch.device], tuple[nn.Module, torch.optim.Optimizer, Callable[[nn.Module], Tensor]]]

HEAD_WIDTH = 32
SIZES = {"width": 384, "layers": 6, "batch_size": 4, "context": 64}


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.attention_in(hidden).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class ByteGPT(nn.Module):
    """Takes `[batch, context + 1]` bytes, and returns the loss of predicting each from those before it."""

    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256, bias=False))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, text: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.tokens(text[:, :-1]) + self.positions))
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())


def gpt_workload(
    width: int = SIZES["width"],
    layers: int = SIZES["layers"],
    batch_size: int = SIZES["batch_size"],
    context: int = SIZES["context"],
) -> Workload:
    def build(device: torch.device) -> tuple[nn.Module, torch.optim.Optimizer, Callable[[nn.Module], Tensor]]:
        model = ByteGPT(width, layers, context).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=device.type in ("cpu", "cuda") or None)
        generator = torch.Generator().manual_seed(dist.get_rank())
        shape = (batch_size, context + 1)
        return model, optimizer, lambda model: model(torch.randint(256, shape, generator=generator).to(device))

    return build


def _load(path: str, device: torch.device) -> tuple:
    usage = (
        "`--workload` takes package.module:function. The function takes a device and returns (model, optimizer, "
        "compute_loss), where compute_loss(model) gives one batch's loss."
    )
    try:
        function = resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        sys.exit(f"Cannot import the workload {path!r}: {error}. {usage}")
    made = function(device) if callable(function) else None
    if not (isinstance(made, tuple) and len(made) == 3 and isinstance(made[0], nn.Module) and callable(made[2])):
        sys.exit(f"The workload {path!r} returned {type(made).__name__}. {usage}")
    return made


def main(workload: str | dict[str, int]) -> None:
    """Trains a workload, or the GPT of these sizes, until `comm-bench` stops it."""
    from .... import Accelerator

    accelerator = Accelerator()
    torch.manual_seed(0)
    build = partial(_load, workload) if isinstance(workload, str) else gpt_workload(**workload)
    model, optimizer, compute_loss = build(accelerator.device)
    model, optimizer = accelerator.prepare(model, optimizer)
    while True:
        accelerator.backward(compute_loss(model))
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
