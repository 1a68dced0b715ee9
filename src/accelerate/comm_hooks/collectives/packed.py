"""Averages a list of tensors in one message, optionally in 16 bits, without overflow or underflow."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..codecs.cast import EXACT
from ..runtime.executor import Job, run_overlapped
from ..runtime.transport import Transport
from .segment import Segment
from .selection import uses_two_levels
from .two_level import TwoLevelCollective


# Leaves room under float16's largest value for the rounding of a sum.
_FP16_PEAK = 2.0**14


def peak(tensor: Tensor) -> Tensor:
    """The largest magnitude, or NaN, with no copy of the tensor."""
    lowest, highest = torch.aminmax(tensor)
    return torch.maximum(lowest.neg(), highest)


class PackedAverage:
    """Averages lists of tensors, in two levels if the machines have them and `within_node` is not `flat`."""

    def __init__(self, transport: Transport, within_node: str) -> None:
        self._transport = transport
        two_levels = uses_two_levels(transport.topology, within_node)
        self._collective = TwoLevelCollective(transport, EXACT, EXACT) if two_levels else None
        # The backend's all-reduce only sums.
        self._divisor = 1 if two_levels else transport.size

    def average(self, tensors: Sequence[Tensor], wire: torch.dtype) -> Job:
        """Averages `tensors` in place, sent as `wire`. For float16 the ranks first agree on a scale for each."""
        wide = torch.promote_types(tensors[0].dtype, torch.float32)
        message = tensors[0].new_empty(sum(tensor.numel() for tensor in tensors), dtype=wire)
        sections = message.split([tensor.numel() for tensor in tensors])
        pieces = [section.view(tensor.shape) for section, tensor in zip(sections, tensors)]
        if wire != torch.float16:
            for piece, tensor in zip(pieces, tensors):
                piece.copy_(tensor)
            yield from self._all_reduce(message.div_(self._divisor))
            for piece, tensor in zip(pieces, tensors):
                tensor.copy_(piece)
            return
        # A maximum over ranks may drop NaN. It travels in the values instead.
        peaks = torch.stack([peak(tensor).to(wide) for tensor in tensors]).nan_to_num_(0, 0)
        yield self._transport.all_reduce(peaks, dist.ReduceOp.MAX)
        units = peaks.div_(_FP16_PEAK).clamp_(min=torch.finfo(wide).tiny).unsqueeze(1)
        for piece, tensor, unit in zip(pieces, tensors, units):
            torch.div(tensor, unit * self._divisor, out=piece)
        yield from self._all_reduce(message)
        for piece, tensor, unit in zip(pieces, tensors, units):
            torch.mul(piece, unit, out=tensor)

    def _all_reduce(self, message: Tensor) -> Job:
        if self._collective is None:
            yield self._transport.all_reduce(message)
            return
        jobs = list(self._collective.all_reduce(message, (Segment(0, (len(message),)),)))
        if len(jobs) == 1:
            yield from jobs[0]
        else:
            # Yielded one by one, they would advance only as later buckets arrive.
            run_overlapped(jobs)
