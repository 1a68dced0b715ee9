"""
Checks the built-in communication hooks under FSDP2, by training a small model and comparing the results.

Launch this script on two or more ranks. It uses NCCL on GPUs, and gloo on CPUs.
"""

import argparse
import math
from contextlib import nullcontext

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.comm_hooks.config.table import HOOKS, NO_HOOK


_WIDTH = 67


class Block(nn.Module):
    """
    A residual block for tests, with cases that are hard for FSDP2 to shard.

    They are a frozen layer, a branch that `forward` may skip, and sizes that do not divide evenly among the ranks.
    """

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm, self.frozen = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _WIDTH).requires_grad_(False)
        self.branch = nn.Linear(_WIDTH, _WIDTH)
        self.up, self.down = nn.Linear(_WIDTH, hidden), nn.Linear(hidden, _WIDTH)

    def forward(self, hidden: torch.Tensor, branch: bool) -> torch.Tensor:
        normed = self.norm(hidden)
        extra = self.branch(normed) if branch else 0
        return hidden + self.down(self.up(self.frozen(normed)).tanh()) + extra


class Net(nn.Module):
    """
    A small test language model of two residual blocks, whose embedding and output layer share their weight.

    `hidden` is the hidden size of the first block. `forward` returns the loss.
    """

    _no_split_modules = ["Block"]

    def __init__(self, hidden: int = 101) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(53, _WIDTH), nn.Linear(_WIDTH, 53, bias=False)
        self.tokens.weight = self.head.weight
        self.blocks = nn.ModuleList([Block(hidden), Block(101)])

    def forward(self, tokens: torch.Tensor, branch: bool = True) -> torch.Tensor:
        hidden = self.tokens(tokens)
        for block in self.blocks:
            hidden = block(hidden, branch)
        return nn.functional.cross_entropy(self.head(hidden).float(), tokens.flip(0))


def sharding_accelerator(fields: dict | str | None, **settings: object) -> Accelerator:
    """
    Returns an `Accelerator` with `comm_hook=fields` that shards each `Block` of the test model with FSDP2.

    `fields` is a communication hook's name, a dictionary of communication settings, or `None` for the launcher's
    settings. `settings` are further arguments of `FullyShardedDataParallelPlugin`.
    """
    defaults: dict = {"auto_wrap_policy": "transformer_based_wrap", "reshard_after_forward": True}
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, **{**defaults, **settings})
    accelerator = Accelerator(comm_hook=fields, fsdp_plugin=plugin)
    assert accelerator.is_fsdp2 and accelerator.num_processes > 1, "launch this script on two or more ranks"
    # A process's `Accelerator`s share one state, which has the plugin of the first.
    accelerator.state.fsdp_plugin = plugin
    return accelerator


def batch(accelerator: Accelerator, step: int) -> torch.Tensor:
    """Returns random tokens that depend only on `step` and the rank."""
    generator = torch.Generator().manual_seed(100 * step + accelerator.process_index)
    return torch.randint(53, (32,), generator=generator).to(accelerator.device)


def own_shards(model: nn.Module) -> torch.Tensor:
    """Returns this rank's FSDP2 shards of all the model's parameters, concatenated into one flat tensor."""
    return torch.cat([parameter.to_local().detach().flatten() for parameter in model.parameters()])  # type: ignore[attr-defined]


def train_with_everything(
    fields: dict, dtype: torch.dtype | None = None, hidden: int = 101, replicas: int = 1
) -> torch.Tensor:
    """
    Trains a test model for six steps under FSDP2, and returns the change in this rank's parameter shards, flattened.

    The run uses a gradient scaler, clipping and gradient accumulation, and overflows at step 3.

    Args:
        fields: The communication settings, such as `{"comm_hook": "int8"}`. Empty for plain FSDP2.
        dtype: The type for mixed precision, if any.
        hidden: The hidden size of the first block.
        replicas: How many copies of the sharded model there are. More than one means HSDP.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    accelerator = sharding_accelerator(fields, mixed_precision_policy=(policy := MixedPrecisionPolicy(dtype, dtype)))
    scaler = accelerator.scaler = torch.amp.GradScaler(accelerator.device.type, init_scale=64.0)
    torch.manual_seed(0)
    module = Net(hidden)
    if replicas > 1:
        shape = replicas, accelerator.num_processes // replicas
        mesh = init_device_mesh(accelerator.device.type, shape, mesh_dim_names=("replicate", "shard"))
        for each in (*module.blocks, module):
            fully_shard(each, mesh=mesh, mp_policy=policy)
    model, optimizer = accelerator.prepare(module, torch.optim.SGD(module.parameters(), 0.02, 0.9))
    start = own_shards(model)
    for step in range(6):
        optimizer.zero_grad()
        for last in (False, True):
            with nullcontext() if last or step % 2 else accelerator.no_sync(model):
                loss = model(batch(accelerator, 2 * step + last), branch=step % 3 == 0)
                accelerator.backward(loss * (math.inf if step == 3 and accelerator.process_index == 1 else 1))
        scaler.unscale_(optimizer.optimizer)
        accelerator.clip_grad_norm_(model.parameters(), 10.0)
        optimizer.step()
        assert optimizer.step_was_skipped == (step == 3), f"{fields} skips the wrong steps"
    assert not fields or accelerator.comm_stats()["steps"] == 9, f"{fields} ran no hook"
    return own_shards(model) - start


def check_hook(name: str, weights: str, dtype: torch.dtype | None, hidden: int, replicas: int) -> None:
    """
    Checks that two runs with the hook `name` give exactly the same weights, and that these are close to plain FSDP2's.

    A race between streams would show as a difference between the two runs.

    Args:
        weights: How FSDP2's all-gather sends the weights, such as "exact" or "int8".
        dtype: The type for mixed precision, if any.
        hidden: The hidden size of the test model's first block.
        replicas: How many copies of the sharded model there are. More than one means HSDP.
    """
    options = {"weights": weights, **({"pin": "int4"} if name == "auto" else {})}
    fields = {"comm_hook": name, "comm_state_option": options}
    exact, moved, again = (train_with_everything(each, dtype, hidden, replicas) for each in ({}, fields, fields))
    assert torch.equal(moved, again), f"{fields} is not repeatable"
    rounding_allowance = 0.05 if weights != "exact" or dtype is not None else 0.0
    bound = HOOKS[name].implementation().average_error_bound + rounding_allowance
    assert 0 < (moved - exact).norm() < bound * exact.norm(), f"{fields} in {dtype} is too far from plain FSDP2"


def main(words: list[str] | None = None) -> None:
    names = [name for name, hook in HOOKS.items() if hook.supports_reduce_scatter and hook is not NO_HOOK]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hooks", nargs="+", choices=names, default=names)
    parser.add_argument("--replicas", type=int, default=1, help="with more than one, it checks HSDP")
    accelerator, arguments = sharding_accelerator(None), parser.parse_args(words)
    if (replicas := arguments.replicas) < 1 or accelerator.num_processes % replicas:
        parser.error(f"--replicas must divide the {accelerator.num_processes} ranks")
    for name in arguments.hooks:
        accelerator.print(f"Checking {name} under {'HSDP' if replicas > 1 else 'FSDP2'}.", flush=True)
        # On a GPU, the run with `int4` gets a weight so large that it is exchanged in several pieces.
        hidden = 150_001 if name == "int4" and accelerator.device.type != "cpu" else 101
        check_hook(name, "exact", None, hidden, replicas)
        dtype = torch.float16 if name in ("fp16", "int8") else torch.bfloat16
        check_hook(name, "int8" if replicas == 1 else "exact", dtype, 101, replicas)
    rank, size = accelerator.process_index, accelerator.num_processes
    print(f"Rank {rank} of {size} passed on {accelerator.device.type}.\n", end="")
    accelerator.end_training()


if __name__ == "__main__":
    main()
