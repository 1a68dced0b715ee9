"""
Operations on lists of tensors of which most take only a few kernel launches on a GPU, however long the list is.

They use torch's `_foreach_` operators. Those are private by name, but torch's own optimizers run on them. Where a
plain loop is faster on a CPU, a function uses that loop there.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, groupby
from operator import attrgetter
from typing import TypeVar

import torch
from torch import Tensor


_DEVICE_CHUNK_BYTES = 2**26
_DEVICE_AND_TYPE = attrgetter("device", "dtype")
_Item = TypeVar("_Item")


def _alike(*lists: Sequence[Tensor]) -> Iterator[tuple[list[Tensor], ...]]:
    """
    Groups one list of tensors, or several parallel lists, by device and type. Positions at which the first list has an
    empty tensor are left out.

    Yields one tuple for each group, which holds the group's part of each list.

    A `_foreach_` operator on a list of mixed types would take a launch for each tensor. The lists can be long, so this
    function loops over tensors with `map` and `compress` where it can, which are faster than Python's loops.
    """
    kinds = list(zip(*(map(_DEVICE_AND_TYPE, each) for each in lists), strict=True))
    has_values, distinct = list(map(Tensor.numel, lists[0])), dict.fromkeys(kinds)
    for kind in distinct:
        chosen = has_values if len(distinct) == 1 else [size and own == kind for size, own in zip(has_values, kinds)]
        if any(chosen):
            yield tuple(list(compress(each, chosen)) for each in lists)


def in_chunks(items: Iterable[_Item], tensor_of: Callable[[_Item], Tensor], cpu_bytes: int) -> Iterator[list[_Item]]:
    """
    Splits `items`, in order, into lists whose tensors have one type and device and are of limited total size.

    Splitting lets one list be sent while the next is being computed. A list ends before an item of another type or
    device, or with the item that brings it to at least `cpu_bytes` bytes on a CPU, or to at least 64 MiB on other
    devices.

    Args:
        tensor_of: Returns an item's tensor.
    """
    for _, alike in groupby(items, lambda item: (tensor_of(item).dtype, tensor_of(item).device)):
        chunk, size = [], 0
        for item in alike:
            chunk.append(item)
            size += (tensor := tensor_of(item)).nbytes
            if size >= (cpu_bytes if tensor.is_cpu else _DEVICE_CHUNK_BYTES):
                yield chunk
                chunk, size = [], 0
        if chunk:
            yield chunk


def write_change(out: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """
    Writes `new - old` into `out`, computed in the type of `out`, and returns `out`.

    Wherever `new` equals `old` the result is zero, even for an infinite value, whose difference would be NaN.
    """
    change = torch.sub(new, old, out=out) if new.dtype == out.dtype else out.copy_(new).sub_(old)
    # On a CPU, masking takes several times as long as checking that all is finite, so the check comes first.
    return change if change.is_cpu and math.isfinite(change.sum()) else change.masked_fill_(new == old, 0)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies each of `sources` into the tensor at the same position of `targets`."""
    for group in _alike(targets, sources):
        torch._foreach_copy_(group[0], group[1])


def add_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Adds each of `sources`, in place, to the tensor at the same position of `targets`."""
    for group in _alike(targets, sources):
        torch._foreach_add_(group[0], group[1])


def sums_of(firsts: Sequence[Tensor], seconds: Sequence[Tensor], factor: int = 1) -> Sequence[Tensor]:
    """Returns the new tensors `firsts[i] + factor * seconds[i]`. All tensors must have the same type and device."""
    return torch._foreach_add(list(firsts), list(seconds), alpha=factor)


def without_infinities(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """
    Returns copies of `tensors` in which each infinity is replaced by the largest finite value of the same sign.

    All tensors must have the same type and device.
    """
    largest = torch.finfo(tensors[0].dtype).max
    torch._foreach_clamp_max_(copies := torch._foreach_clamp_min(list(tensors), -largest), largest)
    return copies


def zero_each(tensors: Sequence[Tensor]) -> None:
    for (group,) in _alike(tensors):
        torch._foreach_zero_(group)


def scale_each(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiplies each tensor in place by the same `factor`, which is a tensor with a single value."""
    for (group,) in _alike(tensors):
        # With a factor of another type, CUDA takes a launch for each tensor.
        torch._foreach_mul_(group, factor.to(group[0].device, group[0].dtype))


def multiply_each(tensors: Sequence[Tensor], factors: Tensor) -> None:
    """
    Multiplies each `tensors[i]` in place by `factors[i]`. All tensors must be on the same device.

    torch has no fused kernel for this, so it takes one launch for each tensor.
    """
    torch._foreach_mul_(list(tensors), factors.unbind())


def norms(tensors: Sequence[Tensor], order: float) -> Tensor:
    """
    Returns a vector with the norm of each tensor, of the given `order`, computed in float32 or wider.

    The tensors must be dense, real and not empty. The result is on the first tensor's device.
    """
    found: dict[int, Tensor] = {}
    for (group,) in _alike(tensors):
        dtype = torch.promote_types(group[0].dtype, torch.float32)
        found.update(zip(map(id, group), torch._foreach_norm(group, order, dtype=dtype)))
    return torch.stack([found[id(tensor)].to(tensors[0].device) for tensor in tensors])


def sums_of_magnitudes(tensors: Sequence[Tensor]) -> Tensor:
    """
    Returns a vector with the L1 norm of each tensor, in float32 or wider. The tensors must be non-empty vectors of one
    type and device.
    """
    if not tensors[0].is_cpu:
        return norms(tensors, 1)
    # One scratch buffer serves all vectors, because allocating memory for each would cost more than the sums.
    scratch, wide = torch.empty_like(max(tensors, key=len)), torch.promote_types(tensors[0].dtype, torch.float32)
    return torch.stack([torch.abs(each, out=scratch[: len(each)]).sum(dtype=wide) for each in tensors])


def peaks(tensors: Sequence[Tensor]) -> Tensor:
    """
    Returns a vector with the largest magnitude in each tensor, or NaN for a tensor that holds NaN. No tensor may be
    empty.
    """
    if not tensors[0].is_cpu:
        return norms(tensors, math.inf)
    extremes = torch.stack([extreme for each in tensors for extreme in torch.aminmax(each)])
    return extremes.abs_().view(-1, 2).amax(1)
