"""Follows the optimizers that train a model under local steps, whether or not they have been prepared."""

import weakref
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from ...handle import Handle
from ...preparation.registry import process_registry
from ...runtime.optimizers import listen_to_steps, parameters_of
from ...runtime.state_server import broadcast_data
from .refusals import OptimizerCheck, UpdateCheck
from .step_watch import StepWatch


class OptimizerWatch:
    """
    Gives each optimizer the replica's own weights to step on, checks the optimizer, and ends the step afterwards.

    Args:
        on_step: Called between steps, once the shared weights are back in the model.
    """

    _has_seen_master_weights = False

    def __init__(self, handle: Handle, watch: StepWatch, on_step: Callable[[], None]) -> None:
        self._handle, self._watch, self._on_step = handle, watch, on_step
        self.updates = UpdateCheck(handle.parameters)
        self._checks: weakref.WeakKeyDictionary[Optimizer, OptimizerCheck] = weakref.WeakKeyDictionary()
        listen_to_steps(self)

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        owners = process_registry().owners(parameters)
        self._has_seen_master_weights |= not owners
        if self._handle in owners:
            self._watch.swap_in(parameters)
            self.updates.claim(parameters)
            if not self._watch.open_steps:
                self._checks[optimizer] = check = self._checks.get(optimizer) or OptimizerCheck(optimizer)
                check.before_step(optimizer, parameters)
            self._watch.open_steps.append(optimizer)

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        if optimizer in self._watch.open_steps:
            self._watch.open_steps.remove(optimizer)
            if not self._watch.open_steps:
                self._checks[optimizer].after_step(optimizer)
                self._watch.end_step()
                self._on_step()

    def after_update_by_hand(self) -> None:
        """
        Ends a step in which the script has updated the weights itself. Called by `handle.step()`.

        The call allows updates by hand from then on, unless an optimizer has been seen to step on tensors that belong
        to no model. Such a loop has master weights, and must still be refused.
        """
        self.updates.claim(() if self._has_seen_master_weights else self._handle.parameters)
        self._watch.end_step()

    def share_state(self) -> None:
        """Gives every rank the first rank's optimizer state. Under plain DDP, ranks with other states would drift."""
        # Ranks name an optimizer by the places of its parameters in the model.
        places = {parameter: place for place, parameter in enumerate(self._handle.parameters)}
        optimizers = {repr([places.get(p) for p in parameters_of(each)]): each for each in self._checks}
        own = {name: dict(optimizer.state_dict()["state"]) for name, optimizer in optimizers.items()}
        first = broadcast_data(own, 0, self._handle.group, self._handle.device)
        for name in first.keys() & own.keys():
            optimizers[name].load_state_dict({**optimizers[name].state_dict(), "state": first[name]})

    def close(self) -> None:
        for check in self._checks.values():
            check.dcp_refusal.remove()
