"""The hooks' part in `save_state` and `load_state`: gathering before anything is written, and a file of their own."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from ..averaging.hook_state import KEY, decode, encode, state_for
from ..handle import Handle
from ..preparation.registry import process_registry
from ..runtime.optimizers import parameters_of
from ..runtime.topology import Topology
from .omissions import carrying


if TYPE_CHECKING:
    from ...accelerator import Accelerator


# Holds the hook state of parameters that no prepared optimizer has.
FILE_NAME = f"{KEY}.bin"


class _Gathered(NamedTuple):
    """Stands in for an optimizer whose state dict is already here."""

    saved: StateDict | None

    def state_dict(self) -> StateDict | None:
        return self.saved


def _parameters(models: Sequence[torch.nn.Module]) -> list[Tensor]:
    return list(dict.fromkeys(parameter for model in models for parameter in model.parameters()))


def _uncarried(parameters: list[Tensor], optimizers: Sequence[Optimizer]) -> dict[Handle, list[Tensor]]:
    """The handles with state for parameters that none of `optimizers` has, each with those parameters."""
    carried = {p for optimizer in optimizers if hasattr(optimizer, "param_groups") for p in parameters_of(optimizer)}
    return process_registry().with_state(parameter for parameter in parameters if parameter not in carried)


class GatheredState:
    """
    Collects all that is spread over the ranks, so that a save that fails has not yet touched the last one. A rank that
    writes no files only gets ready to serve those that do.

    Attributes:
        optimizers: What to save in place of the prepared optimizers.
    """

    def __init__(self, accelerator: "Accelerator") -> None:
        self._on_each_node = accelerator.project_configuration.save_on_each_node
        self._writes = accelerator.is_local_main_process if self._on_each_node else accelerator.is_main_process
        self._own_file: dict | None = None
        if process_registry().has_state:
            parameters = _parameters(accelerator._models)
            uncarried = _uncarried(parameters, accelerator._optimizers)
            for handle in uncarried:
                handle.is_saved_separately = True
                handle.expect_saves(self._other_writers(handle.topology))
            if self._writes and uncarried:
                self._own_file = encode([handle.save(own) for handle, own in uncarried.items()], parameters)
        self.optimizers = [self._gather(optimizer) for optimizer in accelerator._optimizers]

    def _other_writers(self, topology: Topology) -> int:
        return (len(topology.nodes) if self._on_each_node else 1) - self._writes

    def _gather(self, prepared: Optimizer) -> Optimizer | _Gathered:
        optimizer, registry = getattr(prepared, "optimizer", prepared), process_registry()
        if optimizer not in registry.optimizers:
            return prepared
        spread, handles = registry.spread_states.get(optimizer), registry.with_state(parameters_of(optimizer))
        if not (spread or handles):
            return prepared
        for holder in [spread, *handles]:
            if holder is not None:
                holder.expect_saves(self._other_writers(holder.topology))
        with carrying():
            # Another kind of optimizer may need every rank to call it.
            return _Gathered(prepared.state_dict() if self._writes else None if spread else optimizer.state_dict())

    def write(self, folder: str | Path) -> None:
        """Writes the hooks' own file, or removes that of an earlier save to `folder`."""
        if self._own_file is not None:
            torch.save(self._own_file, Path(folder, FILE_NAME))
        elif self._writes:
            Path(folder, FILE_NAME).unlink(missing_ok=True)


def load_own_file(accelerator: "Accelerator", folder: str | Path) -> None:
    """Restores the hook state that no optimizer has carried."""
    path = Path(folder, FILE_NAME)
    if not (path.exists() or process_registry().has_state):
        return
    parameters = _parameters(accelerator._models)
    states = decode(torch.load(path, weights_only=True), parameters, f"the file {path}") if path.exists() else []
    everything = process_registry().with_state(parameters)
    for handle, own in _uncarried(parameters, accelerator._optimizers).items():
        if state_for(own, states) or len(own) == len(everything[handle]):
            handle.restore(own, states)
    for state in states:
        state.warn_of_dropping()
