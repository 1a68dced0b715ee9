"""Averages any tensors under a hook, with no model."""

import zlib
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import increment_version

from .codecs.base import Codec
from .collectives.base import Collective
from .collectives.segment import Segment
from .collectives.selection import make_collective
from .config.parsing import parse_python_fields
from .config.table import HOOKS
from .runtime.agreement import agree_and_gather
from .runtime.batched import copy_each, peaks
from .runtime.executor import run_overlapped
from .runtime.gloo import is_gloo
from .runtime.lifetime import let_gloo_finish_at_exit
from .runtime.topology import Topology, node_digest
from .runtime.torch_internals import check_torch, default_group
from .runtime.transport import Transport


# A power of two that exceeds the factor by which any codec can enlarge a value.
_HEADROOM = 256
_PLANS_KEPT = 8


@torch.no_grad()
def all_reduce(tensors: Iterable[Tensor], comm_hook: object, group: "dist.ProcessGroup | None" = None) -> None:
    """
    Replaces each tensor with its mean over the ranks, sent as `comm_hook` sends gradients. All ranks end with the same
    bits, and finite tensors have a finite mean. Every rank of `group` must call it, with tensors of the same
    shapes and types.

    Args:
        tensors (`Iterable[torch.Tensor]`):
            Dense floating-point tensors, of any shapes, types and strides.
        comm_hook (`str` or `DDPCommunicationHookType`):
            A built-in hook that keeps no state.
        group (`torch.distributed.ProcessGroup`, *optional*):
            The ranks to average over. Defaults to all.

    Example:

    ```python
    >>> all_reduce([parameter.grad for parameter in model.parameters()], "bf16")
    ```
    """
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    group = default_group() if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError("This rank is no member of `group`. Call `all_reduce` on its members alone.")
    let_gloo_finish_at_exit()
    device = _device_for(group, tensors)
    plan, notes = agree_and_gather(
        lambda: _check_and_plan(comm_hook, tensors),
        lambda plan, in_full: plan.description,
        group,
        device,
        "The ranks passed different arguments to `all_reduce`. {}. Pass the same hook, shapes and types on each.",
        lambda plan: bytes([_may_average_in_place(tensors)]) + node_digest(),
    )
    if group.size() == 1:
        return
    collective, transport = _collective_for(plan, group, Topology.of(note[1:] for note in notes), device)
    with torch.autocast(device.type, enabled=False):
        if all(note[0] for note in notes):
            run_overlapped(collective.all_reduce(tensors[0].detach().view(-1), plan.flats[0].segments))
            increment_version(tensors[0])
        else:
            for flat in plan.flats:
                _average_together(collective, [tensors[index] for index in flat.indices], flat)
    transport.free_buffers()


class _Flat(NamedTuple):
    """Tensors of one type and device, which are averaged together. `indices` are their places in the call."""

    indices: list[int]
    sizes: list[int]
    segments: tuple[Segment, ...]


class _Plan:
    """What follows from a call's hook and from each tensor's shape, type and device. Later calls reuse it."""

    def __init__(self, codec: Codec, kinds: tuple[tuple[torch.Size, torch.dtype, torch.device], ...]) -> None:
        self.codec, self.flats = codec, list[_Flat]()
        for alike in dict.fromkeys(kind[1:] for kind in kinds):
            shapes = {index: kind[0] for index, kind in enumerate(kinds) if kind[1:] == alike}
            sizes = [shape.numel() for shape in shapes.values()]
            places = zip(accumulate(sizes, initial=0), shapes.items())
            segments = tuple(Segment(offset, tuple(shape), key) for offset, (key, shape) in places if shape.numel())
            self.flats.append(_Flat(list(shapes), sizes, segments))
        layout = zlib.crc32(repr([(tuple(shape), dtype, device.type) for shape, dtype, device in kinds]).encode())
        values = sum(shape.numel() for shape, *_ in kinds)
        self.description = (
            f"{type(codec).__name__} on {len(kinds)} tensors of {values} values, with shapes and types {layout:08x}"
        )


_plan_for = lru_cache(_PLANS_KEPT)(_Plan)


def _average_together(collective: Collective, tensors: list[Tensor], flat: _Flat) -> None:
    vectors = [tensor if tensor.dim() == 1 else tensor.reshape(-1) for tensor in tensors]
    mean = _average(collective, vectors, flat.segments)
    if all(map(Tensor.is_contiguous, tensors)):
        copy_each(vectors, mean.split_with_sizes(flat.sizes))
    else:
        copy_each(tensors, [part.view(each.shape) for part, each in zip(mean.split_with_sizes(flat.sizes), tensors)])


def _may_average_in_place(tensors: list[Tensor]) -> bool:
    """Whether there is one contiguous tensor, with values too small to need the second attempt of `_average`."""
    if len(tensors) != 1 or type(only := tensors[0].detach()) is not Tensor:
        return False
    if not (only.is_contiguous() and only.numel()):
        return False
    return peaks([only]).item() < torch.finfo(only.dtype).max / _HEADROOM


@lru_cache(_PLANS_KEPT)
def _collective_for(
    plan: _Plan, group: dist.ProcessGroup, topology: Topology, device: torch.device
) -> tuple[Collective, Transport]:
    """Makes the collective for `plan`, or returns that of a recent call, which has cut its tiles already."""
    transport = Transport(group, topology, device=device)
    return make_collective(transport, plan.codec), transport


def _average(collective: Collective, vectors: list[Tensor], segments: tuple[Segment, ...]) -> Tensor:
    """
    Returns the ranks' mean of `vectors`, end to end.

    Rounding can carry a value that lies near the largest of its type past that limit. So if any mean is not finite,
    which all ranks see alike, the vectors are averaged again at a smaller scale. What is still not finite then comes
    from an input that is not finite.
    """
    run_overlapped(collective.all_reduce(mean := torch.cat(vectors), segments))
    if not segments or peaks([mean]).isfinite().item():
        return mean
    run_overlapped(collective.all_reduce(smaller := torch.cat(vectors).div_(_HEADROOM), segments))
    limit = torch.finfo(mean.dtype).max / _HEADROOM
    return torch.where(mean.isfinite() | ~smaller.isfinite(), mean, smaller.clamp(-limit, limit).mul_(_HEADROOM))


def _device_for(group: dist.ProcessGroup, tensors: list[Tensor]) -> torch.device:
    """Where the ranks compare their arguments. It must not depend on those, which may be what differs."""
    if is_gloo(group, cpu := torch.device("cpu")):
        return cpu
    on_devices = (each.device for each in tensors if isinstance(each, Tensor) and not each.is_cpu)
    return next(on_devices, None) or torch.accelerator.current_accelerator() or cpu


def _check_and_plan(comm_hook: object, tensors: list[Tensor]) -> _Plan:
    """Raises if `all_reduce` cannot take these arguments."""
    check_torch()
    for index, each in enumerate(tensors):
        if not (isinstance(each, Tensor) and each.is_floating_point() and each.layout == torch.strided):
            found = f"{each.layout} of {each.dtype}" if isinstance(each, Tensor) else type(each).__name__
            raise ValueError(f"`all_reduce` averages dense floating-point tensors, and item {index} is {found}.")
    name = parse_python_fields({"comm_hook": comm_hook}).get("comm_hook", "no")
    hook = HOOKS.get(name) if isinstance(name, str) else None
    if hook is None or not hook.scatters or hook.state:
        stateless = ", ".join(each.name for each in HOOKS.values() if each.scatters and not each.state)
        raise ValueError(f"`all_reduce` takes a built-in hook that keeps no state: {stateless}. For others, `attach`.")
    return _plan_for(hook.implementation()(), tuple(map(attrgetter("shape", "dtype", "device"), tensors)))
