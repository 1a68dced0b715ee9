"""Warns at a save that leaves hook state out."""

import traceback
import warnings
import weakref
from collections import OrderedDict
from collections.abc import ItemsView, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from ..preparation.registry import process_registry
from ..runtime.optimizers import parameters_of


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
    if not dist.is_initialized() or dist.get_rank() == 0:
        warnings.warn(
            f"The communication hook's state is left out of {how}, so the hook would start afresh on resuming. "
            f"{remedy}",
            stacklevel=1,
        )


def is_called_by_dcp() -> bool:
    """Whether `torch.distributed.checkpoint` is on the call stack. It tells an optimizer nothing about who asks."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.startswith("torch.distributed.checkpoint") for module in modules)


def is_left_out_by_dcp() -> bool:
    """
    Whether `torch.distributed.checkpoint` is asking, in which case this warns.

    It keeps only the usual keys, or loads only those that the new run already has and fails on any that is missing.
    """
    if asks := is_called_by_dcp():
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


def _has_uncarried() -> bool:
    """Whether a hook keeps state for a model of which no prepared optimizer has a parameter."""
    registry = process_registry()
    stateful = {handle for handle in registry.handles() if handle.has_state and handle.has_run}
    for optimizer in list(registry.optimizers) if stateful else ():
        stateful -= registry.with_state(parameters_of(optimizer)).keys()
    return any(not handle.is_saved_separately for handle in stateful)


def warn_if_uncarried(optimizer: Optimizer) -> None:
    """Warns if `optimizer` seems to step copies of a model's parameters, such as master weights."""
    if not _is_carrying.get() and _has_uncarried() and not process_registry().owners(parameters_of(optimizer)):
        _warn(
            "this state dict, as no prepared optimizer holds the model's own parameters",
            "`accelerator.save_state` keeps it.",
        )


def _warn_of_bare_save(optimizer: Optimizer, state_dict: StateDict) -> None:
    if not _is_carrying.get():
        if any(not handle.is_saved_separately for handle in process_registry().with_state(parameters_of(optimizer))):
            _warn("this state dict", "Save the optimizer that `prepare` returns, or call `accelerator.save_state`.")
        else:
            warn_if_uncarried(optimizer)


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
