"""What `Accelerator` and the objects that it prepares call, to count steps and to have replicas meet."""

import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ...config.schema import load
from ...runtime.optimizers import parameters_of
from ..sharded_optimizer.prepare import is_sharded
from .replicas import SHARDED, UNEVEN_INPUTS, LocalSteps, local_steps_of, running


if TYPE_CHECKING:
    from ....accelerator import Accelerator


class _Passes(threading.local):
    """
    By thread, so that one which only loads data starts no collective.

    Attributes:
        unmet: Those that have stepped in this pass over a dataloader. Each holds its model, which the garbage
            collector could otherwise take on some ranks only.
        is_over: Whether they have met after the last batch of a pass, which a loop may never close.
    """

    def __init__(self) -> None:
        self.unmet: dict[LocalSteps, object] = {}
        self.is_over = False


_passes = _Passes()


def _parameters(accelerator: "Accelerator") -> Iterator[Tensor]:
    return (parameter for model in accelerator._models for parameter in model.parameters())


def check_prepared(accelerator: "Accelerator") -> None:
    """Called when a model or an optimizer has been prepared. Refuses what local steps cannot go with."""
    if local_steps_of(_parameters(accelerator)):
        if is_sharded(accelerator):
            raise ValueError(SHARDED)
        if not accelerator.even_batches:
            raise ValueError(UNEVEN_INPUTS)
        if "transformers.trainer" in sys.modules:
            load("features.local_steps.trainer:meet_when_trainer_stops")()


def refuse_join(accelerator: "Accelerator") -> None:
    if local_steps_of(_parameters(accelerator)):
        raise ValueError(UNEVEN_INPUTS)


def count_step(optimizer: Optimizer, is_last_batch: bool) -> None:
    """Called after a prepared optimizer's step, also after one that the scaler skipped."""
    if not running:
        return
    for steps in local_steps_of(parameters_of(optimizer)):
        steps.step(optimizer)
        _passes.unmet[steps] = steps.model()
        if is_last_batch and steps.has_all_steps and not _passes.is_over:
            between_passes(is_over=True)


def between_passes(is_over: bool = False) -> None:
    """Called when a prepared dataloader starts or ends a pass. With no step since, one rank may do that alone."""
    unmet, _passes.unmet, _passes.is_over = _passes.unmet, {}, is_over
    for steps in unmet if dist.is_initialized() else ():
        if steps in running:
            steps.meet()


def meet(accelerator: "Accelerator") -> None:
    """Averages the replicas of the accelerator's models. Every rank must call it."""
    for steps in local_steps_of(_parameters(accelerator)) if dist.is_initialized() else ():
        _passes.unmet.pop(steps, None)
        steps.meet()


def release(accelerator: "Accelerator") -> None:
    """Lets go of the accelerator's models, for `free_memory`."""
    for steps in local_steps_of(_parameters(accelerator)):
        _passes.unmet.pop(steps, None)
