"""The training script that `comm-bench` times if the user gives none: a small GPT, or the model of `--workload`."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name

import torch
import torch.distributed as dist
from torch import Tensor, nn


# A workload takes the device and returns (a new model, its optimizer, `compute_loss`). `compute_loss` takes the
# prepared model and returns the loss of one batch.
Workload = Callable[[torch.device], tuple[nn.Module, torch.optim.Optimizer, Callable[[nn.Module], Tensor]]]

HEAD_WIDTH = 32
# The default sizes of the built-in GPT. Each key is also a flag of `comm-bench`.
SIZES = {"width": 384, "layers": 6, "batch_size": 4, "context": 64}


class _Block(nn.Module):
    """A pre-norm transformer block: causal self-attention and then an MLP, each with a residual connection."""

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
    """
    A small GPT whose tokens are bytes.

    `forward` takes an integer tensor of shape `[batch, context + 1]`, and returns the mean cross-entropy of predicting
    each byte from the bytes before it.
    """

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
    """
    Returns `comm-bench`'s built-in workload: a function that takes a device and returns (model, optimizer,
    `compute_loss`).

    The model is a small GPT with the hidden size `width` and the sequence length `context`, and the optimizer is
    AdamW. `compute_loss(model)` returns the loss on a new batch of random bytes, which differ by rank.
    """

    def build(device: torch.device) -> tuple[nn.Module, torch.optim.Optimizer, Callable[[nn.Module], Tensor]]:
        model = ByteGPT(width, layers, context).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=device.type in ("cpu", "cuda") or None)
        generator = torch.Generator().manual_seed(dist.get_rank())
        shape = (batch_size, context + 1)
        return model, optimizer, lambda model: model(torch.randint(256, shape, generator=generator).to(device))

    return build


def _load_workload(path: str, device: torch.device) -> tuple:
    """
    Imports the function that the user gave to `comm-bench --workload`, at `path` ("package.module:function"), and
    calls it with `device`.

    Returns the function's (model, optimizer, compute_loss), where `compute_loss(model)` gives one batch's loss. Exits
    with a usage message if the function cannot be imported or returns something else.
    """
    usage = (
        "`--workload` takes package.module:function. The function takes a device and returns (model, optimizer, "
        "compute_loss), where compute_loss(model) gives one batch's loss."
    )
    try:
        function = resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        sys.exit(f"Cannot import the workload {path!r}: {error}. {usage}")
    returned = function(device) if callable(function) else None
    if not (
        isinstance(returned, tuple)
        and len(returned) == 3
        and isinstance(returned[0], nn.Module)
        and callable(returned[2])
    ):
        sys.exit(f"The workload {path!r} returned {type(returned).__name__}. {usage}")
    return returned


def main(workload: str | dict[str, int]) -> None:
    """
    Trains a model in an endless loop for `comm-bench`, which records the first step, times replays of that step, and
    then kills the process.

    `workload` is either the "package.module:function" of `--workload`, which builds the model, or the sizes of the
    built-in GPT as keyword arguments of `gpt_workload`.
    """
    from .... import Accelerator

    accelerator = Accelerator()
    torch.manual_seed(0)
    build = partial(_load_workload, workload) if isinstance(workload, str) else gpt_workload(**workload)
    model, optimizer, compute_loss = build(accelerator.device)
    model, optimizer = accelerator.prepare(model, optimizer)
    while True:
        accelerator.backward(compute_loss(model))
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
