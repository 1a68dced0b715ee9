"""The one place where the `Accelerator`s of a process find each other's models and optimizers."""

from functools import cache
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakSet

from torch import nn
from torch.optim import Optimizer

from ..reducers.hook_state import HookState
from .base import Strategy
from .ddp.models import PreparedModels


if TYPE_CHECKING:
    from .zero.optimizer import OptimizerSharding


class Registry:
    """
    Records the prepared models and optimizers. It holds them weakly, so an entry goes when its key does.

    Attributes:
        models: The DDP models, and their strategies.
        fsdp2_strategies: That of each module in an FSDP2 model that has one.
        optimizers: The torch optimizers that have been prepared.
        shardings: The sharding of each optimizer that has one.
        pending_states: By optimizer, hook state that was loaded before its model was prepared.
    """

    def __init__(self) -> None:
        self.models = PreparedModels()
        self.fsdp2_strategies: WeakKeyDictionary[nn.Module, Strategy] = WeakKeyDictionary()
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        self.shardings: WeakKeyDictionary[Optimizer, OptimizerSharding] = WeakKeyDictionary()
        self.pending_states: WeakKeyDictionary[Optimizer, list[HookState]] = WeakKeyDictionary()

    def strategies(self) -> list[Strategy]:
        """Those of all models that are measured."""
        kinds = self.models.strategies, self.models.observers, self.fsdp2_strategies
        return list(dict.fromkeys(strategy for kind in kinds for strategy in list(kind.values())))

    def strategies_of(self, model: nn.Module) -> list[Strategy]:
        """Those that measure `model`, wrapped or not, or a part of it."""
        models = self.models
        found = [models.strategies.get(m) or models.observers.get(m) for m in models.models_of(model.parameters())]
        return list(filter(None, dict.fromkeys([*found, *map(self.fsdp2_strategies.get, model.modules())])))


@cache
def process_registry() -> Registry:
    """
    The registry that all sessions share. One `Accelerator` may prepare a model and another its optimizer, and a
    handler or a prepared optimizer may be called with no `Accelerator` at hand.
    """
    return Registry()
