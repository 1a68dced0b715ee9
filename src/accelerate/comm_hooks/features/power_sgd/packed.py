"""Averages a list of tensors in one message, optionally in 16 bits, without overflow or underflow."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ...codecs.cast import EXACT
from ...codecs.transfer import to_device
from ...collectives.segment import Segment
from ...collectives.selection import leaves_it_to_backend, make_collective, runs_hierarchically
from ...runtime.batched import copy_each, peaks
from ...runtime.executor import Job, run_overlapped
from ...runtime.transport import Transport


# Leaves room under float16's largest value for the rounding of a sum.
_FP16_PEAK = 2.0**14


class PackedAverage:
    """Averages lists of tensors, hierarchically if the topology and `within_node` have exact values go that way."""

    def __init__(self, transport: Transport, within_node: str) -> None:
        self._transport = transport
        by_backend = leaves_it_to_backend(EXACT, within_node, transport.is_gloo)
        is_hierarchical = runs_hierarchically(transport.topology, within_node) and not by_backend
        self._collective = make_collective(transport, EXACT, within_node="exact") if is_hierarchical else None
        # The backend only sums. A flat collective would divide after the cast to float16, and so round twice.
        self._divisor = 1 if is_hierarchical else transport.size

    def average(self, tensors: Sequence[Tensor], wire: torch.dtype) -> Job:
        """Averages `tensors` in place, sent as `wire`. For float16 the ranks first agree on a scale for each."""
        wide, sizes = torch.promote_types(tensors[0].dtype, torch.float32), [tensor.numel() for tensor in tensors]
        values = tensors[0].new_empty(sum(sizes), dtype=wide if wire == torch.float16 else wire)
        views = [section.view(tensor.shape) for section, tensor in zip(values.split(sizes), tensors)]
        copy_each(views, tensors)
        if wire == torch.float16:
            # A maximum over ranks may drop NaN. It travels in the values instead.
            largest = peaks(views).nan_to_num_(0, 0)
            yield self._transport.all_reduce(largest, dist.ReduceOp.MAX)
            units = largest.div_(_FP16_PEAK).clamp_(min=torch.finfo(wide).tiny)
            repeats = to_device(torch.tensor(sizes, device="cpu"), values.device)
            units = units.repeat_interleave(repeats, output_size=len(values))
            message = values.div_(units * self._divisor).to(wire)
            yield from self._all_reduce(message)
            torch.mul(message, units, out=values)
        else:
            yield from self._all_reduce(values.div_(self._divisor))
        copy_each(tensors, views)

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
