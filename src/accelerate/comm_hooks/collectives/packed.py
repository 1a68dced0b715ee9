"""Averages a list of tensors in one message, optionally in 16 bits, without overflow or underflow."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..runtime.executor import Job
from ..runtime.transport import Transport


# Leaves room under float16's largest value for the rounding of a sum.
_FP16_PEAK = 2.0**14


def peak(tensor: Tensor) -> Tensor:
    """The largest magnitude, or NaN, with no copy of the tensor."""
    lowest, highest = torch.aminmax(tensor)
    return torch.maximum(lowest.neg(), highest)


def average_all(transport: Transport, tensors: Sequence[Tensor], wire: torch.dtype) -> Job:
    """Averages `tensors` in place, sent as `wire`. For float16 the ranks first agree on a scale for each tensor."""
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    message = tensors[0].new_empty(sum(tensor.numel() for tensor in tensors), dtype=wire)
    sections = message.split([tensor.numel() for tensor in tensors])
    pieces = [section.view(tensor.shape) for section, tensor in zip(sections, tensors)]
    if wire != torch.float16:
        for piece, tensor in zip(pieces, tensors):
            piece.copy_(tensor)
        yield transport.all_reduce(message.div_(transport.size))
        for piece, tensor in zip(pieces, tensors):
            tensor.copy_(piece)
        return
    # A maximum over ranks may drop NaN. It travels in the values instead.
    peaks = torch.stack([peak(tensor).to(wide) for tensor in tensors]).nan_to_num_(0, 0)
    yield transport.all_reduce(peaks, dist.ReduceOp.MAX)
    units = peaks.div_(_FP16_PEAK).clamp_(min=torch.finfo(wide).tiny).unsqueeze(1)
    for piece, tensor, unit in zip(pieces, tensors, units):
        torch.div(tensor, unit * transport.size, out=piece)
    yield transport.all_reduce(message)
    for piece, tensor, unit in zip(pieces, tensors, units):
        torch.mul(piece, unit, out=tensor)
