"""Converts a parameter's optimizer state between the plain optimizer's form and one rank's slice of it."""

from typing import Any

import torch
from torch import Tensor

from ..layout import unflatten
from .ownership import Shard


def to_cpu(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value.to("cpu", copy=True) if isinstance(value, Tensor) else value for name, value in values.items()}


def cut(values: dict[str, Any], parameter: Tensor, shard: Shard | None, rank: int) -> dict[str, Any]:
    """A copy of what `rank` keeps of a parameter's whole state."""
    if shard is not None and not shard.is_held_by(rank):
        return {}
    kept = {}
    for name, value in values.items():
        if isinstance(value, Tensor):
            if shard is not None and shard.owner is None and value.dim() > 0:
                if value.shape != parameter.shape:
                    raise ValueError(
                        f"The optimizer state `{name}` has shape {tuple(value.shape)}, but its parameter has "
                        f"{tuple(parameter.shape)}. Load a checkpoint of this model and optimizer."
                    )
                value = shard.slice_of(value.to_dense(), rank)
            value = value.clone()
        kept[name] = value
    return kept


def paste(whole: dict[str, Any], part: dict[str, Any], parameter: Tensor, shard: Shard, rank: int) -> None:
    """Adds to `whole` what `rank` kept."""
    for name, value in part.items():
        if shard.owner is None and isinstance(value, Tensor) and value.dim() > 0:
            if name not in whole:
                flat = torch.zeros(parameter.numel(), dtype=value.dtype, device="cpu")
                whole[name] = unflatten(flat, parameter.shape, shard.order)
            shard.slice_of(whole[name], rank).copy_(value)
        else:
            whole.setdefault(name, value)
