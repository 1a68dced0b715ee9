"""Converts between a tensor and its values in the order in which they lie in memory."""

from functools import cache

import torch
from torch import Tensor


@cache
def _identity(dimensions: int) -> tuple[int, ...]:
    return tuple(range(dimensions))


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from outermost to innermost, as DDP lays out this parameter's gradient."""
    identity = _identity(tensor.dim())
    if tensor.is_contiguous():
        return identity
    order = tuple(sorted(identity, key=lambda dimension: -tensor.stride(dimension)))
    return order if tensor.permute(order).is_contiguous() else identity


def flatten(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """The values of `tensor` in `order`: a view if that is how they lie."""
    if len(order) == 1:
        return tensor
    return (tensor if order == _identity(len(order)) else tensor.permute(order)).reshape(-1)


def unflatten(flat: Tensor, shape: torch.Size, order: tuple[int, ...]) -> Tensor:
    """Undoes `flatten`, as a view."""
    inverse = [order.index(dimension) for dimension in range(len(order))]
    return flat.view([shape[dimension] for dimension in order]).permute(inverse)


def reorder(flat: Tensor, shape: torch.Size, before: tuple[int, ...], after: tuple[int, ...]) -> None:
    """Rearranges `flat`, in place, from the memory order `before` to `after`."""
    flat.copy_(flatten(unflatten(flat.clone(), shape, before), after))
