"""The hooks' part in `save_state` and `load_state`: gathering before anything is written, and a file of their own."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from ..reducers.hook_state import KEY, decode, encode
from ..runtime.topology import Topology
from ..strategies.base import ResumableStrategy
from ..strategies.optimizers import parameters_of
from ..strategies.registry import Registry
from .omissions import carrying
from .restoring import drop, restore, state_for, with_state


# Holds the hook state of parameters that no prepared optimizer has.
FILE_NAME = f"{KEY}.bin"


class _Gathered(NamedTuple):
    """Stands in for an optimizer whose state dict is already here."""

    saved: StateDict | None

    def state_dict(self) -> StateDict | None:
        return self.saved


def _parameters(models: Sequence[torch.nn.Module]) -> list[Tensor]:
    return list(dict.fromkeys(parameter for model in models for parameter in model.parameters()))


def _uncarried(
    parameters: list[Tensor], optimizers: Sequence[Optimizer], registry: Registry
) -> dict[ResumableStrategy, list]:
    carried = {p for optimizer in optimizers if hasattr(optimizer, "param_groups") for p in parameters_of(optimizer)}
    return with_state((parameter for parameter in parameters if parameter not in carried), registry)


class GatheredState:
    """
    Collects all that is spread over the ranks, so that a save that fails has not yet touched the last one.

    Args:
        prepared: The prepared optimizers.
        writes: Whether this rank writes files. If not, it only gets ready to serve those that do.
        on_each_node: Whether one rank of each node writes.

    Attributes:
        optimizers: What to save in place of `prepared`.
    """

    def __init__(
        self,
        models: Sequence[torch.nn.Module],
        prepared: Sequence[Optimizer],
        registry: Registry,
        writes: bool,
        on_each_node: bool,
    ) -> None:
        self._registry, self._writes, self._on_each_node = registry, writes, on_each_node
        self._own_file: dict | None = None
        if registry.models.strategies:
            parameters = _parameters(models)
            uncarried = _uncarried(parameters, prepared, registry)
            for strategy in uncarried:
                strategy.has_own_file = True
                strategy.expect_saves(self._other_writers(strategy.topology))
            if writes and uncarried:
                self._own_file = encode([strategy.save(share) for strategy, share in uncarried.items()], parameters)
        self.optimizers = [self._gather(optimizer) for optimizer in prepared]

    def _other_writers(self, topology: Topology) -> int:
        return (len(topology.nodes) if self._on_each_node else 1) - self._writes

    def _gather(self, prepared: Optimizer) -> Optimizer | _Gathered:
        optimizer = getattr(prepared, "optimizer", prepared)
        if optimizer not in self._registry.optimizers:
            return prepared
        sharding, strategies = (
            self._registry.shardings.get(optimizer),
            with_state(parameters_of(optimizer), self._registry),
        )
        if not (sharding or strategies):
            return prepared
        for holder in [sharding, *strategies]:
            if holder is not None:
                holder.expect_saves(self._other_writers(holder.topology))
        with carrying():
            # Another kind of optimizer may need every rank to call it.
            return _Gathered(prepared.state_dict() if self._writes else None if sharding else optimizer.state_dict())

    def write(self, folder: str | Path) -> None:
        """Writes the hooks' own file, or removes that of an earlier save to `folder`."""
        if self._own_file is not None:
            torch.save(self._own_file, Path(folder, FILE_NAME))
        elif self._writes:
            Path(folder, FILE_NAME).unlink(missing_ok=True)


def load_own_file(
    folder: str | Path, models: Sequence[torch.nn.Module], prepared: Sequence[Optimizer], registry: Registry
) -> None:
    """Restores the hook state that no optimizer has carried."""
    path = Path(folder, FILE_NAME)
    if not (path.exists() or registry.models.strategies):
        return
    parameters = _parameters(models)
    states = decode(torch.load(path, weights_only=True), parameters, f"the file {path}") if path.exists() else []
    everything = with_state(parameters, registry)
    for strategy, share in _uncarried(parameters, prepared, registry).items():
        if state_for(share, states) or len(share) == len(everything[strategy]):
            restore(strategy, share, states)
    for state in states:
        drop(state)
