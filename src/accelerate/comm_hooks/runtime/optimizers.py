"""
Lists an optimizer's parameters, and notifies listeners when any torch optimizer steps, whether or not it went through
`Accelerator.prepare`.
"""

import weakref
from functools import cache
from typing import Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """
    Returns the parameters of all the optimizer's parameter groups, in the order in which its state dict numbers them.
    """
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class StepListener(Protocol):
    """An object that is called before and after each step of any optimizer, with the optimizer's parameters."""

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None: ...

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None: ...


def listen_to_steps(listener: StepListener) -> None:
    """
    Calls the listener's `before_step` and `after_step` around each step of every torch optimizer in this process.

    The listener is held by a weak reference, so the calls stop once nothing else refers to it.
    """
    _listeners().add(listener)


@cache
def _listeners() -> weakref.WeakSet[StepListener]:
    """
    Returns the process's set of objects whose `before_step` and `after_step` are called around each step of any torch
    optimizer. The first call registers the global optimizer hooks that call them.

    Those hooks are never removed. Removing a hook when its listener is garbage-collected could change torch's
    dictionary of hooks while torch iterates over it.
    """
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
