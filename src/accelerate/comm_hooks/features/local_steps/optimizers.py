"""
Follows the optimizers that train a model under local steps (the setting `sync_every`), whether or not they have been
passed to `Accelerator.prepare`.
"""

import weakref
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ...handle import Handle
from ...preparation.registry import process_registry
from ...runtime.optimizers import listen_to_steps, parameters_of
from ...runtime.plain_data import broadcast_data
from .refusals import OptimizerCheck, RestoreCheck, UpdateCheck, refuse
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
        restores: The check for a loop that restores a copy of the weights within each step.
        has_seen_restores: Whether that check has found such a loop before the replicas began to train apart. If it
            finds one later, `before_step` raises.
    """

    has_seen_restores = _has_seen_master_weights = False
    _synced_passes_before_step = _synced_passes_at_save = 0

    def __init__(self, handle: Handle, watch: StepWatch, on_step: Callable[[], None]) -> None:
        self._handle, self._watch, self._on_step = handle, watch, on_step
        self.updates, self.restores = UpdateCheck(handle.parameters), RestoreCheck(handle.parameters, handle.device)
        self._checks: weakref.WeakKeyDictionary[Optimizer, OptimizerCheck] = weakref.WeakKeyDictionary()
        self._hooks: list[RemovableHandle] = []
        listen_to_steps(self)

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """
        Gives `parameters` this rank's locally trained weights, and records that the step of `optimizer` has begun.

        Called before the step of any optimizer in the process, with that optimizer's parameters. It raises
        `ValueError` if the optimizer is of a kind that cannot work with local steps. If the optimizer trains another
        managed model, this model may get the shared weights back. Parameters that belong to no managed model suggest
        master weights, and that is noted.
        """
        owners = process_registry().owners(parameters)
        self._has_seen_master_weights |= not owners
        if self._handle in owners:
            self._watch.swap_in(parameters)
            self.updates.claim(parameters)
            if not self._watch.open_steps:
                self._check_before_step(optimizer, parameters)
            self._watch.open_steps.append(optimizer)
        elif owners:
            self._watch.before_other_models_step()

    def _check_before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """Runs the checks of the loop and of `optimizer` that are due before an outermost step on `parameters`."""
        if self.restores.is_restored(parameters):
            if self._watch.has_parted:
                refuse(
                    "a loop that copies the weights before the forward pass and restores them after the backward pass",
                    "Quantize or perturb a copy of the weights inside `forward`",
                )
            self.has_seen_restores = True
        if optimizer not in self._checks:
            self._checks[optimizer] = OptimizerCheck(optimizer)
            self._hooks += [
                optimizer.register_state_dict_pre_hook(self._before_save),
                optimizer.register_load_state_dict_post_hook(self._after_load),
            ]
        self._checks[optimizer].before_step(optimizer, parameters)
        self._synced_passes_before_step = self._watch.synced_passes

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """
        Swaps the weights that all ranks share back into the model, and calls `on_step`, after an optimizer's step.

        That happens only if `optimizer` trains this model, and its step is not nested in another step. The method
        raises `ValueError` if the step has shown that the optimizer keeps its own copy of the weights.
        """
        if optimizer in self._watch.open_steps:
            self._watch.open_steps.remove(optimizer)
            if not self._watch.open_steps:
                has_run_backward = self._watch.synced_passes != self._synced_passes_before_step
                self._checks[optimizer].after_step(optimizer, has_run_backward)
                self._watch.end_step()
                self.restores.after_step()
                self._on_step()

    def _before_save(self, optimizer: Optimizer) -> None:
        self._synced_passes_at_save = self._watch.synced_passes

    def _after_load(self, optimizer: Optimizer) -> None:
        """
        Reports a load of an optimizer's state to the `StepWatch`, which may take it for part of a roll-back.

        A load is not reported if an optimizer has been saved since the last backward pass, because the script is then
        most likely putting back what it has just saved.
        """
        if self._synced_passes_at_save != self._watch.synced_passes:
            self._watch.note_load("optimizer")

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
        """Removes the hooks on the optimizers' `state_dict` and `load_state_dict`."""
        for hook in (*self._hooks, *(check.dcp_refusal for check in self._checks.values())):
            hook.remove()
