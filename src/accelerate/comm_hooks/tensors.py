"""
Implements the public `all_reduce`, which averages any tensors over the ranks with a communication hook's compression,
and needs no model.

1. The ranks check in one all-gather that they have passed the same hook, shapes and types. The same all-gather tells
   them which ranks share a machine.
2. The tensors of each type and device are concatenated into one flat tensor. A single contiguous tensor is usually
   averaged in place instead.
3. A compressed all-reduce averages each flat tensor, and the means are copied back.
"""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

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


# Rounding can make a value larger, but no codec makes it larger by this factor. It is a power of two, so that dividing
# by it is exact.
_HEADROOM = 256
_PLANS_KEPT = 8


@torch.no_grad()
def all_reduce(tensors: Iterable[Tensor], comm_hook: object, group: "dist.ProcessGroup | None" = None) -> None:
    """
    Replaces each tensor, in place, with its mean over the ranks. The values are compressed for sending as the hook
    `comm_hook` compresses gradients, so the mean may be rounded.

    Every rank of `group` must call this function, with tensors of the same shapes and types. The ranks wait for each
    other, and all end with bit-identical results. If the inputs are finite, so is the mean.

    Args:
        tensors (`Iterable[torch.Tensor]`):
            Dense floating-point tensors, of any shapes, types and strides.
        comm_hook (`str` or `DDPCommunicationHookType`):
            A built-in hook that keeps no state between calls, such as `"bf16"`.
        group (`torch.distributed.ProcessGroup`, *optional*):
            The ranks to average over. Defaults to all ranks.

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
    # Each rank's note is one byte that says whether the rank can average in place, followed by the id of its machine.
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
    topology = Topology.of(note[1:] for note in notes)
    with _collective_for(plan, group, topology, device) as collective, torch.autocast(device.type, enabled=False):
        if all(note[0] for note in notes):
            run_overlapped(collective.all_reduce(tensors[0].detach().view(-1), plan.flats[0].segments))
            # A kernel may have written to the memory without autograd's knowledge.
            increment_version(tensors[0])
        else:
            for flat in plan.flats:
                _average_together(collective, [tensors[index] for index in flat.indices], flat)


class _Flat(NamedTuple):
    """
    Describes the tensors of one type and device in a call of `all_reduce`. They are concatenated and averaged
    together.

    Args:
        indices: Each tensor's position in the caller's list.
        sizes: Each tensor's number of values.
        segments: The offset and shape, within the concatenation, of each tensor that is not empty.
    """

    indices: list[int]
    sizes: list[int]
    segments: tuple[Segment, ...]


class _Plan:
    """
    Says how a call of `comm_hooks.all_reduce` groups its tensors by type and device, to average each group as one flat
    tensor. Recent plans are cached for later calls with the same `codec` and `kinds`.

    Args:
        codec: The compression format in which the values are sent.
        kinds: The shape, type and device of each tensor.

    Attributes:
        flats: For each combination of type and device, which tensors have it and where they lie in their
            concatenation.
        description: A text that identifies the codec, shapes and types. The ranks compare this text.
    """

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
    """
    Replaces each of `tensors`, which have one type and device, with its mean over the ranks. Blocks until done.

    `collective` does the compressed all-reduce. `flat` gives each tensor's size and place in the concatenation of
    `tensors`, which is what gets sent. Every rank must call this function.
    """
    vectors = [tensor if tensor.dim() == 1 else tensor.reshape(-1) for tensor in tensors]
    mean = _average(collective, vectors, flat.segments)
    if all(map(Tensor.is_contiguous, tensors)):
        copy_each(vectors, mean.split_with_sizes(flat.sizes))
    else:
        copy_each(tensors, [part.view(each.shape) for part, each in zip(mean.split_with_sizes(flat.sizes), tensors)])


def _may_average_in_place(tensors: list[Tensor]) -> bool:
    """
    Returns whether this rank could average the caller's tensor without making a copy.

    That needs a single tensor that is contiguous, not empty and not of a tensor subclass. Its values must also be
    below 1/256 of the largest of their type in magnitude. Larger values could overflow when they are compressed, and
    averaging them a second time at a smaller scale needs the original values.
    """
    if len(tensors) != 1 or type(only := tensors[0].detach()) is not Tensor:
        return False
    if not (only.is_contiguous() and only.numel()):
        return False
    return peaks([only]).item() < torch.finfo(only.dtype).max / _HEADROOM


_recent_collectives: WeakKeyDictionary[dist.ProcessGroup, dict[tuple, tuple[Collective, Transport]]] = (
    WeakKeyDictionary()
)


@contextmanager
def _collective_for(
    plan: _Plan, group: dist.ProcessGroup, topology: Topology, device: torch.device
) -> Iterator[Collective]:
    """
    Returns a context manager that provides a `Collective`, which all-reduces tensors over `group` in the compression
    format `plan.codec`. `topology` says which ranks share a machine.

    If the block succeeds, the collective's GPU buffers are freed and the collective is cached, because it works out
    how to divide the tensors among the ranks at its first use. The 8 most recent collectives of each group are kept. A
    cached collective drops its reference to `group`, so that the cache does not keep a destroyed group alive.
    """
    recent, key = _recent_collectives.setdefault(group, {}), (plan, topology, device)
    if key in recent:
        collective, transport = recent.pop(key)
        transport.group = group
    else:
        collective = make_collective(transport := Transport(group, topology, device=device), plan.codec)
    yield collective
    transport.free_buffers()
    del transport.group
    recent[key] = collective, transport
    if len(recent) > _PLANS_KEPT:
        del recent[next(iter(recent))]


def _average(collective: Collective, vectors: list[Tensor], segments: tuple[Segment, ...]) -> Tensor:
    """
    Concatenates `vectors`, and returns the mean of that concatenation over the ranks. The vectors stay unchanged.
    Every rank must call this function, and it blocks.

    `collective` does the compressed all-reduce. `segments` gives the offset and original shape of each non-empty
    tensor in the concatenation.

    Rounding can push a value that is close to the largest of its type to infinity. So if any mean is not finite, the
    vectors are averaged a second time at a smaller scale, and that result replaces the values that overflowed. All
    ranks get the same mean, so all ranks decide alike. A value that is still not finite comes from an input that was
    not finite.
    """
    run_overlapped(collective.all_reduce(mean := torch.cat(vectors), segments))
    if not segments or peaks([mean]).isfinite().item():
        return mean
    run_overlapped(collective.all_reduce(smaller := torch.cat(vectors).div_(_HEADROOM), segments))
    limit = torch.finfo(mean.dtype).max / _HEADROOM
    return torch.where(mean.isfinite() | ~smaller.isfinite(), mean, smaller.clamp(-limit, limit).mul_(_HEADROOM))


def _device_for(group: dist.ProcessGroup, tensors: list[Tensor]) -> torch.device:
    """
    Returns the device on which the ranks communicate to compare their arguments to `comm_hooks.all_reduce`.

    That is the CPU whenever the group has gloo for CPU tensors, wherever `tensors` lie. The ranks may have passed
    different tensors, and must still meet on the same backend to find that out. Without gloo, it is the device of the
    first tensor that is not on the CPU, or else `torch.accelerator.current_accelerator()`, or else the CPU.
    """
    if is_gloo(group, cpu := torch.device("cpu")):
        return cpu
    on_devices = (each.device for each in tensors if isinstance(each, Tensor) and not each.is_cpu)
    return next(on_devices, None) or torch.accelerator.current_accelerator() or cpu


def _check_and_plan(comm_hook: object, tensors: list[Tensor]) -> _Plan:
    """
    Checks the arguments of `comm_hooks.all_reduce` on this rank, and returns a `_Plan`, which holds the hook's
    compression format and groups `tensors` by type and device.

    Raises `ValueError` unless `comm_hook` names a built-in hook that keeps no state, and all `tensors` are dense
    floating-point tensors. Raises `RuntimeError` if this version of torch lacks a private function that is needed.
    """
    check_torch()
    for index, each in enumerate(tensors):
        if not (isinstance(each, Tensor) and each.is_floating_point() and each.layout == torch.strided):
            found = f"{each.layout} of {each.dtype}" if isinstance(each, Tensor) else type(each).__name__
            raise ValueError(f"`all_reduce` averages dense floating-point tensors, and item {index} is {found}.")
        if each.element_size() == 1:
            raise ValueError(
                f"`all_reduce` needs 16 bits or more, and item {index} is {each.dtype}. Convert it first."
            )
    name = parse_python_fields({"comm_hook": comm_hook}).get("comm_hook", "no")
    hook = HOOKS.get(name) if isinstance(name, str) else None
    if hook is None or not hook.supports_reduce_scatter or hook.state:
        stateless = ", ".join(each.name for each in HOOKS.values() if each.supports_reduce_scatter and not each.state)
        raise ValueError(f"`all_reduce` takes a built-in hook that keeps no state: {stateless}. For others, `attach`.")
    return _plan_for(hook.implementation()(), tuple(map(attrgetter("shape", "dtype", "device"), tensors)))
