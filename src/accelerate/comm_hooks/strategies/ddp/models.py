"""Finds the DDP model, and its strategy, behind a parameter."""

from collections.abc import Iterable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..steps import StepListeners
from .bypass import BypassWatch
from .parameters import averaged_parameters


if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from .observer import DDPObserver
    from .strategy import DDPStrategy


class PreparedModels:
    """The DDP models of this process, oldest first, held weakly."""

    def __init__(self) -> None:
        self._averaged: WeakKeyDictionary[DistributedDataParallel, dict[Tensor, bool]] = WeakKeyDictionary()
        # Of those that run a built-in hook, or reduce-scatter for a sharded optimizer.
        self.strategies: WeakKeyDictionary[DistributedDataParallel, DDPStrategy] = WeakKeyDictionary()
        # Of the others, if they are measured.
        self.observers: WeakKeyDictionary[DistributedDataParallel, DDPObserver] = WeakKeyDictionary()
        self.bypass_watches: WeakKeyDictionary[DistributedDataParallel, BypassWatch] = WeakKeyDictionary()
        self.step_listeners = StepListeners()

    def add(self, model: DistributedDataParallel) -> dict[Tensor, bool]:
        """Returns `averaged_parameters` as of the first call, since DDP keeps a parameter that is frozen later."""
        if model not in self._averaged:
            self._averaged[model] = averaged_parameters(model)
        return self._averaged[model]

    def group_of(self, model: DistributedDataParallel) -> "ProcessGroup":
        """The ranks over which the model's gradients are averaged."""
        return self.strategies[model].group if model in self.strategies else model.process_group

    def models_of(self, parameters: Iterable[Tensor]) -> dict[DistributedDataParallel, list[Tensor]]:
        """The models that average `parameters`, each with its share. A module wrapped twice is the newer one's."""
        newest = {parameter: model for model, averaged in list(self._averaged.items()) for parameter in averaged}
        found: dict[DistributedDataParallel, list[Tensor]] = {}
        for parameter in parameters:
            if parameter in newest:
                found.setdefault(newest[parameter], []).append(parameter)
        return found

    def strategies_of(self, parameters: Iterable[Tensor]) -> "dict[DDPStrategy, list[Tensor]]":
        """As `models_of`, but gives the strategies of those models that have one."""
        models = self.models_of(parameters) if self.strategies else {}
        return {self.strategies[model]: share for model, share in models.items() if model in self.strategies}
