"""Saves and loads hook state in a checkpoint folder, for `Accelerator.save_state` and `Accelerator.load_state`."""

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
from .omissions import suppress_omission_warnings


if TYPE_CHECKING:
    from ...accelerator import Accelerator


# Holds the hook state of parameters that no prepared optimizer has.
FILE_NAME = f"{KEY}.bin"


class _Gathered(NamedTuple):
    """Takes the place of an optimizer in `save_state`, and returns a state dict that has been collected already."""

    saved: StateDict | None

    def state_dict(self) -> StateDict | None:
        return self.saved


def _parameters(models: Sequence[torch.nn.Module]) -> list[Tensor]:
    """Returns the parameters of all `models` in order. A parameter that models share is listed once."""
    return list(dict.fromkeys(parameter for model in models for parameter in model.parameters()))


def _outside_optimizers(parameters: list[Tensor], optimizers: Sequence[Optimizer]) -> dict[Handle, list[Tensor]]:
    """Returns `{handle: parameters}` for the parameters that have hook state and belong to none of `optimizers`."""
    carried = {p for optimizer in optimizers if hasattr(optimizer, "param_groups") for p in parameters_of(optimizer)}
    return process_registry().with_state(parameter for parameter in parameters if parameter not in carried)


class GatheredState:
    """
    Collects hook state and sharded optimizer state from all ranks, before `save_state` writes any file.

    If collecting fails, an earlier checkpoint in the same folder is therefore still intact. On a rank that writes
    files, the constructor blocks until the state has arrived. Any other rank only gets ready to send its part to the
    ranks that write.

    Attributes:
        optimizers: The objects whose `state_dict()` is to be saved, one for each prepared optimizer.
    """

    def __init__(self, accelerator: "Accelerator") -> None:
        self._on_each_node = accelerator.project_configuration.save_on_each_node
        self._writes = accelerator.is_local_main_process if self._on_each_node else accelerator.is_main_process
        self._file_contents: dict | None = None
        if process_registry().has_state:
            parameters = _parameters(accelerator._models)
            outside = _outside_optimizers(parameters, accelerator._optimizers)
            for handle in outside:
                handle.is_saved_separately = True
                handle.expect_saves(self._other_writers(handle.topology))
            if self._writes and outside:
                self._file_contents = encode([handle.save(own) for handle, own in outside.items()], parameters)
        self.optimizers = [self._gather(optimizer) for optimizer in accelerator._optimizers]

    def _other_writers(self, topology: Topology) -> int:
        """Returns how many ranks other than this rank write checkpoint files."""
        writers = len(topology.nodes) if self._on_each_node else 1
        return writers - 1 if self._writes else writers

    def _gather(self, prepared: Optimizer) -> Optimizer | _Gathered:
        """
        Returns a stand-in with the optimizer's collected state dict, or `prepared` if there is nothing to collect.
        """
        optimizer, registry = getattr(prepared, "optimizer", prepared), process_registry()
        if optimizer not in registry.optimizers:
            return prepared
        spread, handles = registry.spread_states.get(optimizer), registry.with_state(parameters_of(optimizer))
        if not (spread or handles):
            return prepared
        for holder in [spread, *handles]:
            if holder is not None:
                holder.expect_saves(self._other_writers(holder.topology))
        with suppress_omission_warnings():
            if self._writes:
                return _Gathered(prepared.state_dict())
            # This rank writes nothing, but a third-party optimizer may need every rank to call its `state_dict`.
            return _Gathered(None if spread else optimizer.state_dict())

    def write(self, folder: str | Path) -> None:
        """
        Writes the hook state that no optimizer carries to `ddp_comm_state.bin` in `folder`.

        If there is no such state, the file that an earlier save may have left is removed. Does nothing on a rank that
        writes no checkpoint files.
        """
        if self._file_contents is not None:
            torch.save(self._file_contents, Path(folder, FILE_NAME))
        elif self._writes:
            Path(folder, FILE_NAME).unlink(missing_ok=True)


def load_own_file(accelerator: "Accelerator", folder: str | Path) -> None:
    """
    Restores the hook state of the parameters that belong to no prepared optimizer, from `ddp_comm_state.bin`.

    `load_state` calls this function on every rank. If `folder` has no state for such a model, its hook starts afresh.
    Warns about saved state that no hook can use.
    """
    path = Path(folder, FILE_NAME)
    if not (path.exists() or process_registry().has_state):
        return
    parameters = _parameters(accelerator._models)
    states = decode(torch.load(path, weights_only=True), parameters, f"the file {path}") if path.exists() else []
    everything = process_registry().with_state(parameters)
    for handle, own in _outside_optimizers(parameters, accelerator._optimizers).items():
        # Without saved state, `restore` starts afresh. Skip that if an optimizer carries part of this hook's state.
        if state_for(own, states) or len(own) == len(everything[handle]):
            handle.restore(own, states)
    for state in states:
        state.warn_of_dropping()
