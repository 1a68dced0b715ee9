"""
Checks that `accelerate launch` passes its communication settings on to the ranks.

The script trains once with the launcher's settings, and once with the hook that `--expect` names set in Python. The
two runs must give exactly the same weights.
"""

import argparse
import json
import os

import torch
from torch import nn

from accelerate import Accelerator
from accelerate.comm_hooks.config.environment import VARIABLES


class Run:
    """
    A small test model and its SGD optimizer, prepared for DDP by `Accelerator(comm_hook=fields)`.

    `fields` is a communication hook's name or a dictionary of communication settings. With `None`, the settings from
    `accelerate launch` apply.
    """

    def __init__(self, fields: dict | str | None) -> None:
        self.accelerator = Accelerator(comm_hook=fields)
        assert self.accelerator.num_processes > 1, "launch this script on two or more ranks"
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(40, 90), nn.Tanh(), nn.Linear(90, 70), nn.Tanh(), nn.Linear(70, 40))
        self.model, self.optimizer = self.accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))

    def backward(self, step: int, factor: float = 1.0) -> None:
        """Zeroes the gradients, and backpropagates `factor` times the loss on this rank's batch for `step`."""
        generator = torch.Generator().manual_seed(100 * step + self.accelerator.process_index)
        inputs = torch.randn(32, 40, generator=generator).to(self.accelerator.device)
        self.optimizer.zero_grad()
        self.accelerator.backward((self.model(inputs) - inputs).square().mean() * factor)

    def weights(self) -> torch.Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self.model.parameters()])

    def movement(self, steps: range) -> torch.Tensor:
        """
        Takes a training step for each number in `steps`, and returns the change in the weights as one flat tensor.

        Each number seeds that step's batch. Every rank must call this method, which asserts that all ranks end with
        the same weights.
        """
        start = self.weights()
        for step in steps:
            self.backward(step)
            self.accelerator.clip_grad_norm_(self.model.parameters(), 10.0)
            self.optimizer.step()
        everywhere = self.accelerator.gather(self.weights()).view(self.accelerator.num_processes, -1)
        assert (everywhere == everywhere[0]).all(), "the ranks have drifted apart"
        return self.weights() - start


def distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Returns the relative error `norm(actual - expected) / norm(expected)`."""
    return ((actual - expected).norm() / expected.norm()).item()


def check_launched_settings(hook: str, options: str) -> None:
    """
    Trains with the communication settings from `accelerate launch`, and again with `hook` and its `options` (as JSON)
    set in Python. Checks that both runs give exactly the same weights.

    Also checks that the result differs from plain DDP's, unless `hook` is "no". That shows that the hook has run.
    """
    launched = Run(None).movement(range(5))
    fields = {"comm_hook": hook, "comm_wrapper": "no", "comm_state_option": json.loads(options)}
    assert torch.equal(launched, Run(fields).movement(range(5))), f"the launched settings are not {fields}"
    assert (hook == "no") == (distance(launched, Run("no").movement(range(5))) < 1e-6)


def check_and_turn_off_hook() -> None:
    """
    Trains a small model under the configured communication hook, and checks that all ranks end with the same finite
    weights. Then removes the hook's variables from `os.environ`, so that later `Accelerator`s run without the hook.

    `accelerate test` calls this function, because its later checks need exact gradients. It does nothing unless a hook
    is set and DDP runs on several processes.
    """
    accelerator = Accelerator()
    has_hook = accelerator.ddp_handler is not None and accelerator.ddp_handler.comm_settings().has_hook
    if has_hook and accelerator.distributed_type.value.startswith("MULTI_") and accelerator.num_processes > 1:
        movement = Run(None).movement(range(5))
        assert movement.isfinite().all(), "the communication hook gives gradients that are not finite"
        accelerator.print("The ranks agree under the communication hook. The checks below run without it.")
        for field in ("comm_hook", "comm_wrapper", "comm_state_option"):
            os.environ.pop(VARIABLES[field], None)


def report_success() -> None:
    """Prints that this rank has passed, and ends the process group."""
    accelerator = Accelerator()
    rank, ranks, device = accelerator.process_index, accelerator.num_processes, accelerator.device.type
    print(f"Rank {rank} of {ranks} passed on {device}.\n", end="")
    accelerator.end_training()


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--expect", required=True)
    parser.add_argument("--options", default="{}")
    arguments = parser.parse_args(words)
    check_launched_settings(arguments.expect, arguments.options)
    report_success()


if __name__ == "__main__":
    main()
