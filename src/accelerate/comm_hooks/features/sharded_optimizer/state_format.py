"""Converts a parameter's optimizer state between the plain optimizer's form and one rank's shard of it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...collectives.memory_order import unflatten
from .guard import without_guard
from .placement import Placement


# An optimizer's state for one parameter, by name.
ParameterState = dict[str, object]
# What torch's elementwise optimizers keep for each element. Whatever else a script puts beside it stays whole.
PER_ELEMENT = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "grad_avg"}
    | {"acc_delta", "ax", "prev", "step_size", "sum"}
)


def to_cpu(values: Mapping[str, object]) -> ParameterState:
    """A copy on the CPU."""
    return {name: value.to("cpu", copy=True) if isinstance(value, Tensor) else value for name, value in values.items()}


def require_whole(name: str, value: Tensor, parameter: Tensor) -> None:
    if value.shape != parameter.shape:
        raise ValueError(
            f"The sharded optimizer's state `{name}` has shape {tuple(value.shape)}, but its parameter has "
            f"{tuple(parameter.shape)}. Load a checkpoint of this model and optimizer, or assign that shape."
        )


def cut_tensor(name: str, value: Tensor, parameter: Tensor, placement: Placement, rank: int) -> Tensor:
    """A copy of `rank`'s shard of a whole tensor."""
    require_whole(name, value, parameter)
    return placement.shard_of(without_guard(value).to_dense(), rank).clone()


def cut(values: ParameterState, parameter: Tensor, placement: Placement | None, rank: int) -> ParameterState:
    """A copy of what `rank` keeps of a parameter's whole state."""
    if placement is not None and not placement.is_held_by(rank):
        return {}
    kept = dict(values)
    for name, value in values.items():
        if isinstance(value, Tensor):
            is_cut = placement is not None and placement.bounds and name in PER_ELEMENT
            kept[name] = cut_tensor(name, value, parameter, placement, rank) if placement and is_cut else value.clone()
    return kept


def paste(whole: ParameterState, served: ParameterState, parameter: Tensor, placement: Placement, rank: int) -> None:
    """Adds to `whole` what `rank` served: its shards of a parameter that is cut, or else all that it holds."""
    for name, value in served.items():
        if placement.bounds and isinstance(value, Tensor):
            if not isinstance(target := whole.get(name), Tensor):
                flat = torch.zeros(parameter.numel(), dtype=value.dtype, device="cpu")
                whole[name] = target = unflatten(flat, parameter.shape, placement.order)
            placement.shard_of(target, rank).copy_(value)
        elif rank == placement.owner:
            whole[name] = value
