"""The one place where the `Accelerator`s of a process find each other's models and optimizers."""

from functools import cache
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakSet

from torch.optim import Optimizer

from ..reducers.hook_state import HookState
from .ddp.models import PreparedModels


if TYPE_CHECKING:
    from .zero.optimizer import OptimizerSharding


class Registry:
    """
    Records the prepared models and optimizers. It holds them weakly, so an entry goes when its key does.

    Attributes:
        models: The DDP models, and their strategies.
        optimizers: The torch optimizers that have been prepared.
        shardings: The sharding of each optimizer that has one.
        pending_states: By optimizer, hook state that was loaded before its model was prepared.
    """

    def __init__(self) -> None:
        self.models = PreparedModels()
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        self.shardings: WeakKeyDictionary[Optimizer, OptimizerSharding] = WeakKeyDictionary()
        self.pending_states: WeakKeyDictionary[Optimizer, list[HookState]] = WeakKeyDictionary()


@cache
def process_registry() -> Registry:
    """
    The registry that all sessions share. One `Accelerator` may prepare a model and another its optimizer, and a
    handler or a prepared optimizer may be called with no `Accelerator` at hand.
    """
    return Registry()
