"""The one place where the `Accelerator`s of a process find each other's models and optimizers."""

from collections.abc import Iterable
from functools import cache
from typing import Protocol
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer

from ..averaging.hook_state import HookState
from ..handle import Handle
from ..runtime.topology import Topology


class SpreadState(Protocol):
    """State of which each rank holds a part, and which one rank may ask for alone."""

    topology: Topology

    def expect_saves(self, count: int) -> None: ...


class Registry:
    """
    Records the models that have a handle, and the prepared optimizers. An entry goes when its key is collected.

    Attributes:
        optimizers: The torch optimizers that have been prepared.
        spread_states: That of each optimizer whose own state is spread over the ranks.
        pending_states: By optimizer, hook state that was loaded before its model was prepared.
    """

    def __init__(self) -> None:
        self._handles: WeakKeyDictionary[nn.Module, Handle] = WeakKeyDictionary()
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        self.spread_states: WeakKeyDictionary[Optimizer, SpreadState] = WeakKeyDictionary()
        self.pending_states: WeakKeyDictionary[Optimizer, list[HookState]] = WeakKeyDictionary()

    def add(self, model: nn.Module, handle: Handle) -> None:
        """Makes `handle` the model's, and closes the one that it had."""
        if (earlier := self._handles.pop(model, None)) is not None:
            earlier.close()
        self._handles[model] = handle

    def handles(self) -> list[Handle]:
        """All that are open, oldest first."""
        return [handle for handle in list(self._handles.values()) if handle.is_open]

    def handle_of(self, model: nn.Module) -> Handle | None:
        handle = self._handles.get(model)
        return handle if handle is not None and handle.is_open else None

    def owners(self, parameters: Iterable[Tensor]) -> dict[Handle, list[Tensor]]:
        """The handles that average `parameters`, each with its own. A module wrapped twice is the newer one's."""
        newest = {parameter: handle for handle in self.handles() for parameter in handle.parameters}
        found: dict[Handle, list[Tensor]] = {}
        for parameter in parameters:
            if parameter in newest:
                found.setdefault(newest[parameter], []).append(parameter)
        return found

    @property
    def has_state(self) -> bool:
        return any(handle.has_state for handle in self.handles())

    def with_state(self, parameters: Iterable[Tensor]) -> dict[Handle, list[Tensor]]:
        """As `owners`, but only those whose hook keeps state."""
        owners = self.owners(parameters) if self.has_state else {}
        return {handle: own for handle, own in owners.items() if handle.has_state}

    def measuring(self, model: nn.Module) -> list[Handle]:
        """The handles that keep statistics of `model`, wrapped or not, or of a part of it."""
        found = dict.fromkeys([*self.owners(model.parameters()), *map(self.handle_of, model.modules())])
        return [handle for handle in found if handle is not None and handle.is_measured]


@cache
def process_registry() -> Registry:
    """
    The registry that all sessions share. One `Accelerator` may prepare a model and another its optimizer, and a
    prepared optimizer may be saved with no `Accelerator` at hand.
    """
    return Registry()
