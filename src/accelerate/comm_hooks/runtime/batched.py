"""
Operations on lists of tensors, in a few launches on a device. They use torch's `_foreach_` operators, which are
private by name but are what its optimizers run on. A CPU loops instead, with the functions that are fastest there.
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
    Splits one list, or two parallel lists, by type and device, and leaves out empty tensors.

    A `_foreach_` operator would take a launch for each tensor of a mixed list. The lists can be long, so this function
    keeps its loops over tensors inside `map` and `compress`.
    """
    kinds = list(zip(*(map(_DEVICE_AND_TYPE, each) for each in lists), strict=True))
    has_values, distinct = list(map(Tensor.numel, lists[0])), dict.fromkeys(kinds)
    for kind in distinct:
        chosen = has_values if len(distinct) == 1 else [size and own == kind for size, own in zip(has_values, kinds)]
        if any(chosen):
            yield tuple(list(compress(each, chosen)) for each in lists)


def in_chunks(items: Iterable[_Item], tensor_of: Callable[[_Item], Tensor], cpu_bytes: int) -> Iterator[list[_Item]]:
    """Runs of one type and device, small enough that one is on the wire while the next is worked on."""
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
    """Writes `new - old`, computed in the type of `out`. A value that has stayed gives zero, even if infinite."""
    change = torch.sub(new, old, out=out) if new.dtype == out.dtype else out.copy_(new).sub_(old)
    # On a CPU, the mask takes several times as long as the check that it is not needed.
    return change if change.is_cpu and math.isfinite(change.sum()) else change.masked_fill_(new == old, 0)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for group in _alike(targets, sources):
        torch._foreach_copy_(group[0], group[1])


def add_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for group in _alike(targets, sources):
        torch._foreach_add_(group[0], group[1])


def sums_of(firsts: Sequence[Tensor], seconds: Sequence[Tensor], factor: int = 1) -> Sequence[Tensor]:
    """Returns `first + factor * second` for each pair. All tensors must have one type and device."""
    return torch._foreach_add(list(firsts), list(seconds), alpha=factor)


def without_infinities(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns copies that are clamped to the finite range. All tensors must have one type and device."""
    largest = torch.finfo(tensors[0].dtype).max
    torch._foreach_clamp_max_(copies := torch._foreach_clamp_min(list(tensors), -largest), largest)
    return copies


def zero_each(tensors: Sequence[Tensor]) -> None:
    for (group,) in _alike(tensors):
        torch._foreach_zero_(group)


def scale_each(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiplies each tensor in place by `factor`, a tensor of one value."""
    for (group,) in _alike(tensors):
        # With a factor of another type, CUDA takes a launch for each tensor.
        torch._foreach_mul_(group, factor.to(group[0].device, group[0].dtype))


def multiply_each(tensors: Sequence[Tensor], factors: Tensor) -> None:
    """Multiplies tensors of one device by a factor each. No kernel does that for a list, so it takes a launch each."""
    torch._foreach_mul_(list(tensors), factors.unbind())


def norms(tensors: Sequence[Tensor], order: float) -> Tensor:
    """The norms of dense, real tensors that are not empty, in one tensor of float32 or wider."""
    found: dict[int, Tensor] = {}
    for (group,) in _alike(tensors):
        dtype = torch.promote_types(group[0].dtype, torch.float32)
        found.update(zip(map(id, group), torch._foreach_norm(group, order, dtype=dtype)))
    return torch.stack([found[id(tensor)].to(tensors[0].device) for tensor in tensors])


def sums_of_magnitudes(tensors: Sequence[Tensor]) -> Tensor:
    """The L1 norms of vectors of one type, as `norms` gives them."""
    if not tensors[0].is_cpu:
        return norms(tensors, 1)
    # Fresh memory for each would cost more than the sums.
    scratch, wide = torch.empty_like(max(tensors, key=len)), torch.promote_types(tensors[0].dtype, torch.float32)
    return torch.stack([torch.abs(each, out=scratch[: len(each)]).sum(dtype=wide) for each in tensors])


def peaks(tensors: Sequence[Tensor]) -> Tensor:
    """The largest magnitude in each, or NaN. None may be empty."""
    if not tensors[0].is_cpu:
        return norms(tensors, math.inf)
    extremes = torch.stack([extreme for each in tensors for extreme in torch.aminmax(each)])
    return extremes.abs_().view(-1, 2).amax(1)
