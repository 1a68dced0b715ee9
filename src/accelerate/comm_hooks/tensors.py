"""Averages any tensors under a hook, with no model."""

import zlib
from collections.abc import Iterable
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from .codecs.base import Codec
from .collectives.base import Collective
from .collectives.segment import Segment
from .collectives.selection import make_collective
from .config.parsing import parse_python_fields
from .config.table import HOOKS
from .runtime.agreement import require_agreement
from .runtime.batched import copy_each, peaks
from .runtime.executor import run_overlapped
from .runtime.gloo import is_gloo
from .runtime.lifetime import let_gloo_finish_at_exit
from .runtime.topology import Topology
from .runtime.torch_internals import check_torch, default_group
from .runtime.transport import Transport


# A power of two that exceeds the factor by which any codec can enlarge a value.
_HEADROOM = 256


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
    codec = require_agreement(
        lambda: _codec_for(comm_hook, tensors),
        lambda codec, in_full: _describe(codec, tensors),
        group,
        device,
        "The ranks passed different arguments to `all_reduce`. {}. Pass the same hook, shapes and types on each.",
    )
    if group.size() == 1:
        return
    collective = make_collective(Transport(group, Topology.discover(group, device), device=device), codec)
    by_kind: dict[tuple, dict[int, Tensor]] = {}
    for key, tensor in enumerate(tensors):
        by_kind.setdefault((tensor.dtype, tensor.device), {})[key] = tensor
    with torch.autocast(device.type, enabled=False):
        for alike in by_kind.values():
            sizes = [tensor.numel() for tensor in alike.values()]
            places = zip(accumulate(sizes, initial=0), alike.items())
            segments = tuple(Segment(offset, tuple(t.shape), key) for offset, (key, t) in places if t.numel())
            flat = _average(collective, [tensor.reshape(-1) for tensor in alike.values()], segments)
            means = [mean.view(tensor.shape) for mean, tensor in zip(flat.split(sizes), alike.values())]
            copy_each(list(alike.values()), means)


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


def _codec_for(comm_hook: object, tensors: list[Tensor]) -> Codec:
    """Raises unless the arguments are fit."""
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
    return hook.implementation()()


def _describe(codec: Codec, tensors: list[Tensor]) -> str:
    layout = zlib.crc32(repr([(tuple(each.shape), each.dtype, each.device.type) for each in tensors]).encode())
    values = sum(tensor.numel() for tensor in tensors)
    return f"{type(codec).__name__} on {len(tensors)} tensors of {values} values, with shapes and types {layout:08x}"
