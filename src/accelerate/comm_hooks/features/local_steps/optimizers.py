"""
Follows the optimizers that train a model under local steps (the setting `sync_every`), whether or not they have been
passed to `Accelerator.prepare`.
"""

import weakref
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from ...handle import Handle
from ...preparation.registry import process_registry
from ...runtime.optimizers import listen_to_steps, parameters_of
from ...runtime.plain_data import broadcast_data
from .refusals import OptimizerCheck, UpdateCheck
from .step_watch import StepWatch


class OptimizerWatch:
    """
    Hooks into every optimizer step on a model that takes local steps, in which machines train apart for a while.

    Between steps, such a model holds weights that all ranks share. Before an optimizer steps, this class swaps in the
    weights that this rank has trained, and checks that the optimizer can work with local steps. Afterwards it swaps
    the shared weights back.

    Args:
        handle: Manages the model's communication, and lists its trained parameters.
        watch: Performs the swaps.
        on_step: Called after each outermost optimizer step, once the shared weights are back in the model.

    Attributes:
        updates: The check that raises if weights are updated without an optimizer.
    """

    _has_seen_master_weights = False

    def __init__(self, handle: Handle, watch: StepWatch, on_step: Callable[[], None]) -> None:
        self._handle, self._watch, self._on_step = handle, watch, on_step
        self.updates = UpdateCheck(handle.parameters)
        self._checks: weakref.WeakKeyDictionary[Optimizer, OptimizerCheck] = weakref.WeakKeyDictionary()
        listen_to_steps(self)

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """
        Gives `parameters` this rank's locally trained weights, and records that the step of `optimizer` has begun.

        Called before the step of any optimizer in the process, with that optimizer's parameters. It raises
        `ValueError` if the optimizer is of a kind that cannot work with local steps. If the optimizer does not train
        this model, the method only notes whether the parameters belong to no managed model, which suggests master
        weights.
        """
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
        """
        Swaps the weights that all ranks share back into the model, and calls `on_step`, after an optimizer's step.

        That happens only if `optimizer` trains this model, and its step is not nested in another step. The method
        raises `ValueError` if the step has shown that the optimizer keeps its own copy of the weights.
        """
        if optimizer in self._watch.open_steps:
            self._watch.open_steps.remove(optimizer)
            if not self._watch.open_steps:
                self._checks[optimizer].after_step(optimizer)
                self._watch.end_step()
                self._on_step()

    def after_update_by_hand(self) -> None:
        """
        Swaps the weights that all ranks share back into the model, after the script has updated it without an
        optimizer.

        The script triggers this method by calling `step()` on the model's `Handle`. Local steps raise an error for
        updates without an optimizer, and this call turns that check off. The check stays on if an optimizer has been
        seen to step on tensors that belong to no model: such a loop has master weights, which would undo each average.
        """
        self.updates.claim(() if self._has_seen_master_weights else self._handle.parameters)
        self._watch.end_step()

    def share_state(self) -> None:
        """
        Copies the first rank's state of each optimizer that has stepped on this model to all other ranks.

        Called on all ranks when local steps end, and blocks. Under plain DDP, ranks whose optimizer states differ
        would drift apart.
        """
        # Ranks name an optimizer by the places of its parameters in the model.
        places = {parameter: place for place, parameter in enumerate(self._handle.parameters)}
        optimizers = {repr([places.get(p) for p in parameters_of(each)]): each for each in self._checks}
        own = {name: dict(optimizer.state_dict()["state"]) for name, optimizer in optimizers.items()}
        first = broadcast_data(own, 0, self._handle.group, self._handle.device)
        for name in first.keys() & own.keys():
            optimizers[name].load_state_dict({**optimizers[name].state_dict(), "state": first[name]})

    def close(self) -> None:
        """Removes the `state_dict` hooks that keep `torch.distributed.checkpoint` from saving the optimizers."""
        for check in self._checks.values():
            check.dcp_refusal.remove()
