"""Warns at a save that leaves hook state out."""

import traceback
import warnings
import weakref
from collections import OrderedDict
from collections.abc import ItemsView, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from ..strategies.optimizers import parameters_of
from ..strategies.registry import Registry, process_registry
from .restoring import is_main, with_state


_is_carrying = ContextVar("is_carrying", default=False)


@contextmanager
def carrying() -> Iterator[None]:
    """A block in which an optimizer's state dict lacks hook state only because the caller is about to add it."""
    token = _is_carrying.set(True)
    try:
        yield
    finally:
        _is_carrying.reset(token)


def _warn(how: str, remedy: str) -> None:
    if is_main():
        warnings.warn(
            f"The communication hook's state is left out of {how}, so the hook would start afresh on resuming. "
            f"{remedy}",
            stacklevel=1,
        )


def is_left_out_by_dcp() -> bool:
    """
    Whether `torch.distributed.checkpoint` is asking, in which case this warns.

    It keeps only the usual keys, or loads only those that the new run already has and fails on any that is missing.
    """
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if asks := any(module.startswith("torch.distributed.checkpoint") for module in modules):
        _warn("`torch.distributed.checkpoint`", "`accelerator.save_state` keeps it.")
    return asks


class SkippedByDCP(OrderedDict):
    """Hook state that is empty to `torch.distributed.checkpoint`. It is pickled as a plain `OrderedDict`."""

    was_skipped = False

    def items(self) -> ItemsView:  # type: ignore[override]
        if is_left_out_by_dcp():
            self.was_skipped = True
            return {}.items()
        return super().items()

    def __reduce__(self) -> tuple:
        return OrderedDict, (), None, None, iter(super().items())


def _has_uncarried(registry: Registry) -> bool:
    """Whether a hook keeps state for a model of which no prepared optimizer has a parameter."""
    stateful = {
        strategy for strategy in list(registry.models.strategies.values()) if strategy.has_state and strategy.has_run
    }
    for optimizer in list(registry.optimizers) if stateful else ():
        stateful -= with_state(parameters_of(optimizer), registry).keys()
    return any(not strategy.has_own_file for strategy in stateful)


def warn_if_uncarried(optimizer: Optimizer, registry: Registry) -> None:
    """Warns if `optimizer` seems to step copies of a model's parameters, such as master weights."""
    if not _is_carrying.get() and _has_uncarried(registry) and not registry.models.models_of(parameters_of(optimizer)):
        _warn(
            "this state dict, as no prepared optimizer holds the model's own parameters",
            "`accelerator.save_state` keeps it.",
        )


def _warn_of_bare_save(optimizer: Optimizer, state_dict: StateDict) -> None:
    if not _is_carrying.get():
        registry = process_registry()
        if any(not strategy.has_own_file for strategy in with_state(parameters_of(optimizer), registry)):
            _warn("this state dict", "Save the optimizer that `prepare` returns, or call `accelerator.save_state`.")
        else:
            warn_if_uncarried(optimizer, registry)


class BareSaveWatch:
    """Makes each optimizer that steps warn when it is saved without accelerate's wrapper."""

    def __init__(self) -> None:
        self._watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        if optimizer not in self._watched:
            self._watched.add(optimizer)
            optimizer.register_state_dict_post_hook(_warn_of_bare_save)

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        return
