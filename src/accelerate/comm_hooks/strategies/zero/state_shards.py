"""Converts a parameter's optimizer state between the plain optimizer's form and one rank's shard of it."""

import torch
from torch import Tensor

from ...collectives.memory_order import unflatten
from .placement import Placement


# An optimizer's state for one parameter, by name.
ParameterState = dict[str, object]


def to_cpu(values: ParameterState) -> ParameterState:
    """A copy on the CPU."""
    return {name: value.to("cpu", copy=True) if isinstance(value, Tensor) else value for name, value in values.items()}


def cut(values: ParameterState, parameter: Tensor, placement: Placement | None, rank: int) -> ParameterState:
    """A copy of what `rank` keeps of a parameter's whole state."""
    if placement is not None and not placement.is_held_by(rank):
        return {}
    kept = {}
    for name, value in values.items():
        if isinstance(value, Tensor):
            if placement is not None and placement.owner is None and value.dim() > 0:
                if value.shape != parameter.shape:
                    raise ValueError(
                        f"The optimizer state `{name}` has shape {tuple(value.shape)}, but its parameter has "
                        f"{tuple(parameter.shape)}. Load a checkpoint of this model and optimizer."
                    )
                value = placement.shard_of(value.to_dense(), rank)
            value = value.clone()
        kept[name] = value
    return kept


def paste(whole: ParameterState, part: ParameterState, parameter: Tensor, placement: Placement, rank: int) -> None:
    """Adds to `whole` what `rank` kept."""
    for name, value in part.items():
        if placement.owner is None and isinstance(value, Tensor) and value.dim() > 0:
            if not isinstance(target := whole.get(name), Tensor):
                flat = torch.zeros(parameter.numel(), dtype=value.dtype, device="cpu")
                whole[name] = target = unflatten(flat, parameter.shape, placement.order)
            placement.shard_of(target, rank).copy_(value)
        else:
            whole.setdefault(name, value)
