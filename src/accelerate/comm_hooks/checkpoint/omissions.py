"""Warns when the script saves a checkpoint in a way that leaves out the state of a communication hook."""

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


_is_suppressed = ContextVar("is_suppressed", default=False)


@contextmanager
def suppress_omission_warnings() -> Iterator[None]:
    """
    Turns off, inside the `with` block, the warning that an optimizer's state dict lacks a communication hook's state.

    It is for callers that save the hook's state themselves. The warning about `torch.distributed.checkpoint` stays on.
    """
    token = _is_suppressed.set(True)
    try:
        yield
    finally:
        _is_suppressed.reset(token)


def _warn(how: str, remedy: str) -> None:
    """
    Warns that a checkpoint leaves out a communication hook's state, such as its error feedback.

    In a process group, only rank 0 warns. `how` names what is being saved, such as "this state dict", and `remedy` is
    a sentence that says what to do.
    """
    if not dist.is_initialized() or dist.get_rank() == 0:
        warnings.warn(
            f"The communication hook's state is left out of {how}, so the hook would start afresh on resuming. "
            f"{remedy}",
            stacklevel=1,
        )


def is_called_by_dcp() -> bool:
    """
    Returns whether the current call comes from `torch.distributed.checkpoint` (DCP), directly or indirectly.

    This walks the call stack because nothing else identifies the caller. DCP calls the ordinary `state_dict()` and
    `items()` methods, with no argument or flag that sets it apart from any other caller.
    """
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.startswith("torch.distributed.checkpoint") for module in modules)


def is_left_out_by_dcp() -> bool:
    """
    Returns whether `torch.distributed.checkpoint` (DCP) is on the call stack. If so, warns on rank 0 that the
    checkpoint leaves out hook state. Hook state is what a communication hook keeps between steps, such as PowerSGD's
    error feedback.

    DCP cannot carry hook state. Depending on which DCP function is used, DCP keeps only an optimizer's standard keys,
    or it loads only the keys that the new run has already and fails if the checkpoint lacks one of them.
    """
    if asks := is_called_by_dcp():
        _warn("`torch.distributed.checkpoint`", "`accelerator.save_state` keeps it.")
    return asks


class SkippedByDCP(OrderedDict):
    """
    A dictionary of a communication hook's saved state, whose `items()` is empty when `torch.distributed.checkpoint`
    (DCP) calls it. DCP cannot carry that state, so such a call also warns the user on rank 0.

    Every other caller sees the contents. The dictionary is pickled as a plain `OrderedDict`.

    Attributes:
        was_skipped: Whether `torch.distributed.checkpoint` has iterated over it. The contents were then not loaded
            from the checkpoint, so `load_optimizer` ignores them.
    """

    was_skipped = False

    def items(self) -> ItemsView:  # type: ignore[override]
        if is_left_out_by_dcp():
            self.was_skipped = True
            return {}.items()
        return super().items()

    def __reduce__(self) -> tuple:
        return OrderedDict, (), None, None, iter(super().items())


def _has_state_outside_optimizers() -> bool:
    """
    Returns whether a checkpoint made of the prepared optimizers' state dicts would lose a communication hook's state.

    That is so if some hook keeps state, has averaged gradients at least once, and has no parameter in any prepared
    optimizer. A hook does not count if its state has been saved by another route, such as `Accelerator.save_state`.
    """
    registry = process_registry()
    stateful = {handle for handle in registry.handles() if handle.has_state and handle.has_run}
    for optimizer in list(registry.optimizers) if stateful else ():
        stateful -= registry.with_state(parameters_of(optimizer)).keys()
    return any(not handle.is_saved_separately for handle in stateful)


def warn_if_state_has_no_optimizer(optimizer: Optimizer) -> None:
    """
    Warns on rank 0 that the state dict of `optimizer` lacks the state of a communication hook, if the optimizer seems
    to step copies of the weights.

    A hook's state, such as error feedback, is saved with the optimizer that holds the model's parameters. An optimizer
    over copies, such as float32 master weights, holds none of them. The warning is given if `optimizer` holds no
    parameter of a hooked model, and some hook's state is saved in no other way. No warning is given inside
    `suppress_omission_warnings`.
    """
    if (
        not _is_suppressed.get()
        and _has_state_outside_optimizers()
        and not process_registry().owners(parameters_of(optimizer))
    ):
        _warn(
            "this state dict, as no prepared optimizer holds the model's own parameters",
            "`accelerator.save_state` keeps it.",
        )


def _warn_of_bare_save(optimizer: Optimizer, state_dict: StateDict) -> None:
    """
    Warns on rank 0 if the script saves a plain torch optimizer, whose state dict lacks a communication hook's state.

    torch calls this function after `optimizer.state_dict()`. Only the wrapper that `Accelerator.prepare` returns adds
    the hook's state. There is no warning if no hook keeps state, if that state has been saved by another route, or
    inside `suppress_omission_warnings`. `state_dict` is not examined.
    """
    if not _is_suppressed.get():
        if any(not handle.is_saved_separately for handle in process_registry().with_state(parameters_of(optimizer))):
            _warn("this state dict", "Save the optimizer that `prepare` returns, or call `accelerator.save_state`.")
        else:
            warn_if_state_has_no_optimizer(optimizer)


class BareSaveWatch:
    """
    Warns when the script calls `state_dict()` on a plain torch optimizer, and so fails to save the state that a
    communication hook keeps, such as PowerSGD's error feedback.

    Only the wrapper that `Accelerator.prepare` returns adds that state. There is no warning if the state has been
    saved by another route. This class listens to optimizer steps, and registers the warning as a state dict hook on
    each optimizer at its first step.
    """

    def __init__(self) -> None:
        self._watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        if optimizer not in self._watched:
            self._watched.add(optimizer)
            optimizer.register_state_dict_post_hook(_warn_of_bare_save)

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        return
