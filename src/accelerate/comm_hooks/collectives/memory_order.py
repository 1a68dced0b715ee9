"""
Converts between a tensor and a vector of its values in the order in which they lie in memory.

DDP's buckets hold each gradient in its parameter's memory order, which for `channels_last` is not the logical order.
"""

from functools import cache

import torch
from torch import Tensor


@cache
def _identity(dimensions: int) -> tuple[int, ...]:
    return tuple(range(dimensions))


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """
    Returns the dimensions of `tensor` in the order in which they lie in memory, outermost first.

    That is `(0, 1, 2, 3)` for a contiguous 4-D tensor, and `(0, 2, 3, 1)` for `channels_last`. A tensor with gaps or
    overlaps gets the contiguous order, which is how DDP lays out the gradient of such a parameter.
    """
    identity = _identity(tensor.dim())
    if tensor.is_contiguous():
        return identity
    order = tuple(sorted(identity, key=lambda dimension: -tensor.stride(dimension)))
    return order if tensor.permute(order).is_contiguous() else identity


def flatten(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """
    Returns the values of `tensor` as a vector, with the dimensions traversed in `order`, outermost first.

    The result is a view if the values lie in memory in that order, and otherwise may be a copy.
    """
    if len(order) == 1:
        return tensor
    return (tensor if order == _identity(len(order)) else tensor.permute(order)).reshape(-1)


def unflatten(flat: Tensor, shape: torch.Size, order: tuple[int, ...]) -> Tensor:
    """
    Returns a view of the vector `flat` with the shape `shape`. This is the inverse of `flatten` with the same `order`.
    """
    inverse = [order.index(dimension) for dimension in range(len(order))]
    return flat.view([shape[dimension] for dimension in order]).permute(inverse)


def reorder(flat: Tensor, shape: torch.Size, before: tuple[int, ...], after: tuple[int, ...]) -> None:
    """
    Rearranges `flat`, the flattened values of a tensor of `shape`, in place from the dimension order `before` to
    `after`.
    """
    flat.copy_(flatten(unflatten(flat.clone(), shape, before), after))
