"""
Saves and loads hook state in a checkpoint folder, for `Accelerator.save_state` and `Accelerator.load_state`.

Hook state is what a communication hook keeps between steps, such as PowerSGD's error feedback.
"""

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
    """
    Takes the place of an optimizer in `Accelerator.save_state`. Its `state_dict()` just returns `saved`.

    `saved` is the optimizer's state dict, collected beforehand. It may be `None` on a rank that writes no files.
    """

    saved: StateDict | None

    def state_dict(self) -> StateDict | None:
        return self.saved


def _parameters(models: Sequence[torch.nn.Module]) -> list[Tensor]:
    """Returns the parameters of all `models` in order. A parameter that models share is listed once."""
    return list(dict.fromkeys(parameter for model in models for parameter in model.parameters()))


def _outside_optimizers(parameters: list[Tensor], optimizers: Sequence[Optimizer]) -> dict[Handle, list[Tensor]]:
    """
    Finds the `parameters` that none of `optimizers` holds, and whose communication hook has state to save.

    No optimizer's state dict carries that state, so it needs a file of its own. Returns `{handle: parameters}`, where
    a handle is the object that manages one model's hook.
    """
    carried = {p for optimizer in optimizers if hasattr(optimizer, "param_groups") for p in parameters_of(optimizer)}
    return process_registry().with_state(parameter for parameter in parameters if parameter not in carried)


class GatheredState:
    """
    Collects hook state and sharded optimizer state from all ranks, before `Accelerator.save_state` writes any file.
    Hook state is what a communication hook keeps between steps, such as PowerSGD's error feedback.

    If collecting fails, an earlier checkpoint in the same folder is therefore still intact. On a rank that writes
    files, the constructor blocks until the state has arrived. Any other rank only gets ready to send its part to the
    ranks that write.

    Attributes:
        optimizers: The objects whose `state_dict()` is to be saved, one for each prepared optimizer: the optimizer
            itself, or a stand-in that holds its collected state dict.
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
        """
        Returns how many ranks other than this rank write checkpoint files.

        One rank writes in all, or with `save_on_each_node` one rank on each machine that `topology` lists.
        """
        writers = len(topology.nodes) if self._on_each_node else 1
        return writers - 1 if self._writes else writers

    def _gather(self, prepared: Optimizer) -> Optimizer | _Gathered:
        """
        Returns the object whose `state_dict()` `Accelerator.save_state` should save for the optimizer `prepared`.

        That is `prepared` itself, unless its state is sharded over the ranks or a communication hook keeps state for
        its parameters. In those cases the result is a stand-in that holds a state dict. A rank that writes checkpoint
        files blocks here to collect the whole state dict. On other ranks the stand-in's contents are incomplete or
        `None`.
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
        Writes `ddp_comm_state.bin` in `folder`. That file holds the state of communication hooks, such as error
        feedback, for the parameters that belong to no prepared optimizer.

        If there is no such state, the file that an earlier save may have left is removed. Does nothing on a rank that
        writes no checkpoint files.
        """
        if self._file_contents is not None:
            torch.save(self._file_contents, Path(folder, FILE_NAME))
        elif self._writes:
            Path(folder, FILE_NAME).unlink(missing_ok=True)


def load_own_file(accelerator: "Accelerator", folder: str | Path) -> None:
    """
    Restores hook state from `ddp_comm_state.bin` in `folder`, for the parameters that no prepared optimizer holds.

    Hook state is what a communication hook keeps between steps, such as PowerSGD's error feedback.
    `Accelerator.load_state` calls this function on every rank. If the file is missing or has nothing for a model, that
    model's hook starts afresh, unless an optimizer carries part of the hook's state. Warns about saved state that no
    hook can use.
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
