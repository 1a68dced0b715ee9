"""
Records this process's prepared optimizers, and the object that manages each model's communication hook.

All `Accelerator`s of the process share the record.
"""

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
    The interface of an optimizer's state that is split over the ranks, as under `shard_optimizer`.

    One rank may fetch the whole state for a checkpoint, without the other ranks making a matching call.
    `expect_saves(count)` tells this rank that `count` other ranks are about to ask for its part, so that it stays to
    answer them even if it is exiting. `topology` says which ranks share a machine.
    """

    topology: Topology

    def expect_saves(self, count: int) -> None: ...


class Registry:
    """
    Records the prepared optimizers, and each model's `Handle`, which is the object that manages its communication
    hook.

    Models and optimizers are held weakly, so an entry disappears when its model or optimizer is garbage-collected.

    Attributes:
        optimizers: The torch optimizers that have been prepared.
        spread_states: The sharded state of each optimizer whose state is sharded over the ranks.
        pending_states: For each optimizer, the saved state of communication hooks, such as error feedback, that was
            loaded with the optimizer's state dict before its model was prepared.
    """

    def __init__(self) -> None:
        self._handles: WeakKeyDictionary[nn.Module, Handle] = WeakKeyDictionary()
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        self.spread_states: WeakKeyDictionary[Optimizer, SpreadState] = WeakKeyDictionary()
        self.pending_states: WeakKeyDictionary[Optimizer, list[HookState]] = WeakKeyDictionary()

    def add(self, model: nn.Module, handle: Handle) -> None:
        """
        Records `handle` as the object that manages the communication hook of `model`.

        If the model had a handle already, that earlier handle is closed, which takes its hook off the model.
        """
        if (earlier := self._handles.pop(model, None)) is not None:
            earlier.close()
        self._handles[model] = handle

    def handles(self) -> list[Handle]:
        """
        Returns the `Handle` of each recorded model, oldest first.

        A `Handle` is the object that manages one model's communication hook. Handles that have been closed, which
        takes the hook off the model, are left out.
        """
        return [handle for handle in list(self._handles.values()) if handle.is_open]

    def handle_of(self, model: nn.Module) -> Handle | None:
        """
        Returns the `Handle` of `model`, which is the object that manages the model's communication hook.

        Returns `None` if the model has no handle, or if the handle has been closed, which takes the hook off the
        model.
        """
        handle = self._handles.get(model)
        return handle if handle is not None and handle.is_open else None

    def owners(self, parameters: Iterable[Tensor]) -> dict[Handle, list[Tensor]]:
        """
        Groups `parameters` by the model that they belong to, and returns `{the model's Handle: parameters}`.

        A `Handle` is the object that manages one model's communication hook. Parameters that belong to no handle, or
        only to a closed one, are left out. If a module has been wrapped twice, for example in DDP, its parameters are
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
        """Whether any model's communication hook keeps state for a checkpoint, such as PowerSGD's error feedback."""
        return any(handle.has_state for handle in self.handles())

    def with_state(self, parameters: Iterable[Tensor]) -> dict[Handle, list[Tensor]]:
        """
        Groups `parameters` by model, and returns `{the model's Handle: parameters}` for the hooks that have state to
        save.

        A `Handle` is the object that manages one model's communication hook. Parameters are left out unless their
        model's hook keeps state between steps, such as PowerSGD's error feedback.
        """
        owners = self.owners(parameters) if self.has_state else {}
        return {handle: own for handle, own in owners.items() if handle.has_state}

    def measuring(self, model: nn.Module) -> list[Handle]:
        """
        Returns the `Handle`s that collect communication statistics, such as bytes sent, for `model` or a submodule.

        A `Handle` is the object that manages one model's communication hook. `model` may be the DDP wrapper or the
        module inside it.
        """
        found = dict.fromkeys([*self.owners(model.parameters()), *map(self.handle_of, model.modules())])
        return [handle for handle in found if handle is not None and handle.is_measured]


@cache
def process_registry() -> Registry:
    """
    Returns the one `Registry` of this process, which all `Accelerator`s share.

    The registry records the prepared optimizers, and the object that manages each model's communication hook.

    The registry is global because one `Accelerator` may prepare a model and another its optimizer, and because a
    prepared optimizer may be saved with no `Accelerator` at hand.
    """
    return Registry()
