"""
Checks the built-in hooks under DDP, by training small models and comparing the results.

Launch this script on two or more ranks. It uses NCCL on GPUs, and gloo on CPUs.
"""

import argparse
import copy
import gc
import math
from contextlib import nullcontext

import torch
from torch import nn

from accelerate import Accelerator
from accelerate.comm_hooks.collectives.encoded import EncodedCollective
from accelerate.comm_hooks.config.table import HOOKS
from accelerate.comm_hooks.features.quantization.codecs import QuantizedCodec
from accelerate.test_utils.scripts.check_launched_settings import Run, distance, report_success


# The low-rank hooks meet their error bound only at full rank.
_FULL_RANK = {"start_powerSGD_iter": 1, "matrix_approximation_rank": 1000, "min_compression_rate": 0}


def check_hook(name: str, sharding: dict, exact: torch.Tensor) -> None:
    """
    Checks that the communication hook `name` trains a small model to nearly the same weights as plain DDP.

    Also checks that an overflow on one rank gives a gradient norm that is not finite on every rank, and that training
    resumes from the state dicts of the model and the optimizer. Every rank must call this function.

    Args:
        sharding: Further settings, either empty or such as `{"shard_optimizer": True}`.
        exact: The change in the flattened weights over the first eight steps of plain DDP.
    """
    options = _FULL_RANK if HOOKS[name].start_option else {}
    fields = {"comm_hook": name, "comm_state_option": options, "bucket_cap_mb": 0.01, **sharding}
    # Over several steps, the order of summation alone moves the weights by more than one step's bound.
    run, bound = Run(fields), max(HOOKS[name].implementation().average_error_bound, 1e-2 if options else 1e-5)
    assert distance(run.movement(range(8)), exact) < bound, f"{name} is too far from plain DDP"

    run.backward(0, math.inf if run.accelerator.process_index == 1 else 1)
    norm = run.accelerator.clip_grad_norm_(run.model.parameters(), math.inf)
    assert not norm.isfinite(), f"{name} hid an overflow"

    resumed = Run(fields)
    resumed.model.load_state_dict(run.model.state_dict())
    resumed.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
    apart = distance(resumed.movement(range(8, 11)), run.movement(range(8, 11)))
    assert apart <= (bound if name in ("auto", "fp16", "bf16") else 1e-2), f"{name} does not resume"
    assert name == "no" or run.accelerator.comm_stats()["bytes_sent"] > 0


class EdgeCaseModel(nn.Module):
    """
    A test model with three cases that are hard for a communication hook.

    They are a weight that is not contiguous, a bfloat16 layer among float32 ones, and a branch that `forward` may
    skip. `forward` returns the loss.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.branch = nn.Linear(64, width), nn.Linear(64, 64, dtype=torch.bfloat16)
        self.down = nn.Parameter(torch.randn(64, width).T / width)

    def forward(self, inputs: torch.Tensor, branch: bool) -> torch.Tensor:
        extra = self.branch(inputs.bfloat16()) if branch else 0
        return (self.up(inputs).tanh() @ self.down + extra - inputs).square().mean()


def train_with_everything(fields: dict) -> torch.Tensor:
    """
    Trains a test model for six steps under DDP, and returns a matrix whose row `i` holds rank `i`'s trained weights.

    `fields` holds the communication settings, such as `{"comm_hook": "int8"}`. Every rank must call this function.

    The run uses a gradient scaler and gradient accumulation, overflows at step 3, and has the main rank alone ask for
    the optimizer's state dict.
    """
    accelerator = Accelerator(comm_hook={**fields, "find_unused_parameters": True})
    device, rank = accelerator.device, accelerator.process_index
    torch.manual_seed(0)
    # On a GPU, the run with `int4` gets a weight so large that it is exchanged in several pieces.
    gpu_width = 150_000 if fields["comm_hook"] == "int4" else 4096
    module = EdgeCaseModel(300 if device.type == "cpu" else gpu_width)
    # A GPU's scaler cannot unscale bfloat16.
    stepped = [module.down, *module.up.parameters()]
    accelerator.scaler = torch.amp.GradScaler(device.type, init_scale=64.0)
    model, optimizer = accelerator.prepare(module, torch.optim.AdamW(stepped, lr=1e-4))
    torch.manual_seed(rank)
    for step in range(6):
        model.zero_grad()
        for last in (False, True):
            with nullcontext() if last else accelerator.no_sync(model):
                loss = model(torch.randn(16, 64).to(device), branch=step % 3 == rank)
                accelerator.backward(loss * (math.inf if step == 3 and rank == 1 else 1))
        optimizer.step()
        assert optimizer.step_was_skipped == (step == 3), f"{fields} skips the wrong steps"
        if accelerator.is_main_process and step % 3 == 0:
            assert optimizer.state_dict()["state"][0]["exp_avg"].shape == module.down.shape
    assert fields["comm_hook"] == "no" or accelerator.comm_stats()["bytes_sent"] > 0, f"{fields} ran no hook"
    weights = torch.cat([parameter.detach().flatten() for parameter in stepped])
    return accelerator.gather(weights).view(accelerator.num_processes, -1)


def check_repeatable(name: str, sharding: dict) -> None:
    """
    Trains twice with the hook `name`, and checks that all ranks of both runs end with exactly the same weights.

    A race between threads or streams would show as a difference. `sharding` holds further settings, and is either
    empty or such as `{"shard_optimizer": True}`.
    """
    options = "start_powerSGD_iter=1" if HOOKS[name].start_option else "pin=int8" if name == "auto" else None
    fields = {"comm_hook": name, "comm_state_option": options, **sharding, "bucket_cap_mb": 0.01}
    weights = torch.cat(
        [train_with_everything({**fields, "gradient_as_bucket_view": bool(sharding)}) for _ in range(2)]
    )
    assert (weights == weights[0]).all(), f"{fields} is not repeatable"
    # With a scaler, a prepared optimizer is in a reference cycle, and would keep its device memory.
    if not weights.is_cpu:
        gc.collect()


def train_locally(name: str) -> torch.Tensor:
    """
    Trains a test model with local SGD under the communication hook `name`, and returns the final weights and buffers.

    The run takes one step of ordinary DDP and then five local steps, in which gradients are not averaged. The ranks
    average their models every two steps (`sync_every=2`), including the last step. The result is a matrix whose row
    `i` holds rank `i`'s values, so the rows should be equal.
    """
    options = {"start_localSGD_iter": 1}
    fields = {"comm_hook": name, "comm_state_option": options, "sync_every": 2, "find_unused_parameters": True}
    accelerator = Accelerator(comm_hook=fields)
    torch.manual_seed(0)
    (module := EdgeCaseModel(300)).register_buffer("last_inputs", torch.zeros(16, 64))
    model, optimizer = accelerator.prepare(module, torch.optim.AdamW(module.parameters()))
    torch.manual_seed(accelerator.process_index)
    for step in range(6):
        loss = model(inputs := torch.randn(16, 64).to(accelerator.device), branch=step == 3)
        module.get_buffer("last_inputs").copy_(inputs)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    assert accelerator.comm_stats()["local_step_share"] == 5 / 6
    state = torch.cat([tensor.float().flatten() for tensor in module.state_dict().values()])
    return accelerator.gather(state).view(accelerator.num_processes, -1)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--hooks", nargs="+", choices=HOOKS, default=list(HOOKS))
    hooks = parser.parse_args(words).hooks
    exact = Run("no").movement(range(8))
    for name in hooks:
        Accelerator().print(f"Checking {name}.", flush=True)
        sharded = {"shard_gradients" if HOOKS[name].supports_reduce_scatter else "shard_optimizer": True}
        shardings = [{}, sharded]
        if name == "no":
            shardings.append({"shard_optimizer": True})
        for sharding in shardings:
            check_hook(name, sharding, exact)
            check_repeatable(name, sharding)
        if name in ("int8", "int4"):
            check_repeatable(name, {**sharded, "comm_state_option": {"weights": name}})
            weights = torch.cat([train_locally(name) for _ in range(2)])
            assert (weights == weights[0]).all(), f"local steps under {name} are not repeatable"
    # Two ranks normally take a shortcut. Turning it off checks the code that three or more ranks would run.
    EncodedCollective.pairs_swap = False
    for name in hooks:
        if issubclass(HOOKS[name].implementation(), QuantizedCodec) and Accelerator().num_processes == 2:
            check_hook(name, {}, exact)
            check_repeatable(name, {})
    EncodedCollective.pairs_swap = True
    report_success()


if __name__ == "__main__":
    main()
