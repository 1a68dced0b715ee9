"""Converts a parameter's optimizer state between the unsharded optimizer's format and one rank's shard of it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...collectives.memory_order import unflatten
from .guard import without_guard
from .placement import Placement


# An optimizer's state for one parameter, by name.
ParameterState = dict[str, object]
# The names of the state tensors in which torch's elementwise optimizers keep one value for each element of a
# parameter. Only these tensors are sharded. Any other entry, such as one that a script adds, stays whole.
PER_ELEMENT = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "grad_avg"}
    | {"acc_delta", "ax", "prev", "step_size", "sum"}
)


def to_cpu(values: Mapping[str, object]) -> ParameterState:
    """Returns a copy of `values`, one parameter's optimizer state, with every tensor copied to the CPU."""
    return {name: value.to("cpu", copy=True) if isinstance(value, Tensor) else value for name, value in values.items()}


def require_whole(name: str, value: Tensor, parameter: Tensor) -> None:
    """Raises unless `value`, the tensor of optimizer state called `name`, has the shape of `parameter`."""
    if value.shape != parameter.shape:
        raise ValueError(
            f"The sharded optimizer's state `{name}` has shape {tuple(value.shape)}, but its parameter has "
            f"{tuple(parameter.shape)}. Load a checkpoint of this model and optimizer, or assign that shape."
        )


def cut_tensor(name: str, value: Tensor, parameter: Tensor, placement: Placement, rank: int) -> Tensor:
    """
    Returns a flat copy of `rank`'s shard of `value`, a tensor of optimizer state such as `exp_avg`. `placement` says
    which elements form each rank's shard. Raises, citing `name`, unless `value` has the shape of `parameter`.
    """
    require_whole(name, value, parameter)
    return placement.shard_of(without_guard(value).to_dense(), rank).clone()


def cut(values: ParameterState, parameter: Tensor, placement: Placement | None, rank: int) -> ParameterState:
    """
    Returns a copy of the part of `values`, a parameter's unsharded optimizer state, that `rank` keeps. `placement`
    says how the parameter is divided among the ranks. With `None`, the rank keeps everything.

    Tensors with one value for each element, such as `exp_avg`, are cut down to the rank's shard if the parameter is
    split into shards. Other entries, such as `step`, are kept whole. The result is empty if only another rank holds
    the parameter's state.
    """
    if placement is not None and not placement.is_held_by(rank):
        return {}
    kept = dict(values)
    for name, value in values.items():
        if isinstance(value, Tensor):
            is_cut = placement is not None and placement.bounds and name in PER_ELEMENT
            kept[name] = cut_tensor(name, value, parameter, placement, rank) if placement and is_cut else value.clone()
    return kept


def merge_into_whole(
    whole: ParameterState, served: ParameterState, parameter: Tensor, placement: Placement, rank: int
) -> None:
    """
    Writes `served`, the part of a parameter's optimizer state that `rank` has sent, into `whole`, the unsharded state
    that is being assembled for a checkpoint.

    If `placement` splits the parameter into shards, each tensor in `served` is a shard, and is copied to its place in
    a tensor of the parameter's shape. If `placement` gives the whole parameter to one rank, the entries are taken as
    they are from that rank, and ignored from any other.
    """
    for name, value in served.items():
        if placement.bounds and isinstance(value, Tensor):
            if not isinstance(target := whole.get(name), Tensor):
                flat = torch.zeros(parameter.numel(), dtype=value.dtype, device="cpu")
                whole[name] = target = unflatten(flat, parameter.shape, placement.order)
            placement.shard_of(target, rank).copy_(value)
        elif rank == placement.owner:
            whole[name] = value
