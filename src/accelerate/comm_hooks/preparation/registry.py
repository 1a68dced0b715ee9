"""Records the hooked models and prepared optimizers of this process, so that all its `Accelerator`s can find them."""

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
    """
    An optimizer's state that is sharded over the ranks, and that one rank may collect without the others calling.

    `expect_saves(count)` tells this rank that `count` other ranks are about to ask for its shard.
    """

    topology: Topology

    def expect_saves(self, count: int) -> None: ...


class Registry:
    """
    Records the `Handle` of each model, and the prepared optimizers.

    Models and optimizers are held weakly, so an entry disappears when its model or optimizer is garbage-collected.

    Attributes:
        optimizers: The torch optimizers that have been prepared.
        spread_states: The sharded state of each optimizer whose state is sharded over the ranks.
        pending_states: For each optimizer, the hook state that was loaded with it before its model was prepared.
    """

    def __init__(self) -> None:
        self._handles: WeakKeyDictionary[nn.Module, Handle] = WeakKeyDictionary()
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        self.spread_states: WeakKeyDictionary[Optimizer, SpreadState] = WeakKeyDictionary()
        self.pending_states: WeakKeyDictionary[Optimizer, list[HookState]] = WeakKeyDictionary()

    def add(self, model: nn.Module, handle: Handle) -> None:
        """Records `handle` as the handle of `model`. If the model had another handle, that handle is closed."""
        if (earlier := self._handles.pop(model, None)) is not None:
            earlier.close()
        self._handles[model] = handle

    def handles(self) -> list[Handle]:
        """Returns all handles that have not been closed, oldest first."""
        return [handle for handle in list(self._handles.values()) if handle.is_open]

    def handle_of(self, model: nn.Module) -> Handle | None:
        """Returns the handle of `model`, or `None` if the model has no handle or its handle is closed."""
        handle = self._handles.get(model)
        return handle if handle is not None and handle.is_open else None

    def owners(self, parameters: Iterable[Tensor]) -> dict[Handle, list[Tensor]]:
        """
        Groups `parameters` by the handle that averages their gradients, and returns `{handle: parameters}`.

        Parameters that no open handle averages are left out. If a module has been wrapped twice, its parameters are
        listed under the newer handle.
        """
        newest = {parameter: handle for handle in self.handles() for parameter in handle.parameters}
        found: dict[Handle, list[Tensor]] = {}
        for parameter in parameters:
            if parameter in newest:
                found.setdefault(newest[parameter], []).append(parameter)
        return found

    @property
    def has_state(self) -> bool:
        """Whether any model's hook keeps state that belongs in a checkpoint."""
        return any(handle.has_state for handle in self.handles())

    def with_state(self, parameters: Iterable[Tensor]) -> dict[Handle, list[Tensor]]:
        """
        Groups `parameters` by handle as `owners` does, but returns only the handles whose hook has state to save.
        """
        owners = self.owners(parameters) if self.has_state else {}
        return {handle: own for handle, own in owners.items() if handle.has_state}

    def measuring(self, model: nn.Module) -> list[Handle]:
        """
        Returns the handles that collect statistics for `model` or a submodule. `model` may be wrapped or unwrapped.
        """
        found = dict.fromkeys([*self.owners(model.parameters()), *map(self.handle_of, model.modules())])
        return [handle for handle in found if handle is not None and handle.is_measured]


@cache
def process_registry() -> Registry:
    """
    Returns the one `Registry` of this process, which all `Accelerator`s share.

    The registry is global because one `Accelerator` may prepare a model and another its optimizer, and because a
    prepared optimizer may be saved with no `Accelerator` at hand.
    """
    return Registry()
