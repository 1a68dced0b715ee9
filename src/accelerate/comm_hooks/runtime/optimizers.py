"""Lists an optimizer's parameters, and tells when any torch optimizer steps, prepared or not."""

import weakref
from functools import cache
from typing import Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """The parameters of all groups, in the order in which a state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class StepListener(Protocol):
    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None: ...

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None: ...


def listen_to_steps(listener: StepListener) -> None:
    """Calls `listener` around each step of any optimizer, for as long as something else holds it."""
    _listeners().add(listener)


@cache
def _listeners() -> weakref.WeakSet[StepListener]:
    """Adds torch's hooks, which then stay: a collection could remove one while torch iterates."""
    listeners: weakref.WeakSet[StepListener] = weakref.WeakSet()

    def before(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        parameters = parameters_of(optimizer)
        for listener in list(listeners):
            listener.before_step(optimizer, parameters)

    def after(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        parameters = parameters_of(optimizer)
        for listener in list(listeners):
            listener.after_step(optimizer, parameters)

    register_optimizer_step_pre_hook(torch.compiler.disable(before))
    register_optimizer_step_post_hook(torch.compiler.disable(after))
    return listeners
