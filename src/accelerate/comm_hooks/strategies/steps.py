"""Tells when any torch optimizer steps, prepared or not."""

import weakref
from typing import Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .optimizers import parameters_of


class StepListener(Protocol):
    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None: ...

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None: ...


class StepListeners:
    """
    Calls its listeners, which it holds weakly, around each step.

    torch's hooks are added with the first listener, and stay: a collection could remove one while torch iterates.
    """

    def __init__(self) -> None:
        self._listeners: weakref.WeakSet[StepListener] = weakref.WeakSet()
        self._is_registered = False

    def add(self, listener: StepListener) -> None:
        self._listeners.add(listener)
        if not self._is_registered:
            self._is_registered = True
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before))
            register_optimizer_step_post_hook(torch.compiler.disable(self._after))

    def _before(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        parameters = parameters_of(optimizer)
        for listener in list(self._listeners):
            listener.before_step(optimizer, parameters)

    def _after(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        parameters = parameters_of(optimizer)
        for listener in list(self._listeners):
            listener.after_step(optimizer, parameters)
