"""Averages a list of tensors, such as PowerSGD's factors, in a single all-reduce that may use 16 bits a value."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...codecs.cast import EXACT
from ...codecs.transfer import to_device
from ...collectives.scaler import finite_peaks, scales_for
from ...collectives.segment import Segment
from ...collectives.selection import make_collective, runs_hierarchically, uses_backend_all_reduce
from ...runtime.batched import copy_each
from ...runtime.executor import Job, run_overlapped
from ...runtime.transport import Transport


class PackedAverage:
    """
    Copies a list of tensors into one message, averages the message over the ranks, and copies the results back.

    The message takes the route that an uncompressed all-reduce would take. That is the backend's own all-reduce, or a
    hierarchical exchange, which averages within each machine and then between machines. The choice depends on how the
    ranks are spread over machines, and on `within_node`, the user's option for the traffic inside a machine.
    """

    def __init__(self, transport: Transport, within_node: str) -> None:
        self._transport = transport
        by_backend = uses_backend_all_reduce(EXACT, within_node, transport.is_gloo)
        is_hierarchical = runs_hierarchically(transport.topology, within_node) and not by_backend
        self._collective = make_collective(transport, EXACT, within_node="exact") if is_hierarchical else None
        # The backend's all-reduce only sums, so the values are divided beforehand. `CastCollective` is not used for
        # this, because it would divide after the cast to float16, and so round twice.
        self._divisor = 1 if is_hierarchical else transport.size

    def average(self, tensors: Sequence[Tensor], wire: torch.dtype) -> Job:
        """
        Returns a job (a generator of collectives) that replaces each of `tensors` with its average over the ranks,
        sent in the type `wire`.

        All ranks must run the job, with tensors of the same shapes. For float16, each tensor is scaled into that
        type's range as `collectives/scaler.py` describes, which takes one more small collective.
        """
        wide, sizes = torch.promote_types(tensors[0].dtype, torch.float32), [tensor.numel() for tensor in tensors]
        values = tensors[0].new_empty(sum(sizes), dtype=wide if wire == torch.float16 else wire)
        views = [section.view(tensor.shape) for section, tensor in zip(values.split(sizes), tensors)]
        copy_each(views, tensors)
        if wire == torch.float16:
            largest = finite_peaks(views)
            yield self._transport.agree_on_largest(largest)
            # Repeating each scale for its tensor's values lets one launch scale all tensors, even without Triton.
            repeats = to_device(torch.tensor(sizes, device="cpu"), values.device)
            scales = scales_for(largest).repeat_interleave(repeats, output_size=len(values))
            message = values.mul_(scales / self._divisor).to(wire)
            yield from self._all_reduce(message)
            torch.div(message, scales, out=values)
        else:
            yield from self._all_reduce(values.div_(self._divisor))
        copy_each(tensors, views)

    def _all_reduce(self, message: Tensor) -> Job:
        """
        Returns a job (a generator of collectives) that averages `message` over the ranks in place.

        The caller must already have divided `message` by `self._divisor`. That is the number of ranks if the backend's
        all-reduce is used, which only sums, and otherwise 1.
        """
        if self._collective is None:
            yield self._transport.all_reduce(message)
            return
        jobs = list(self._collective.all_reduce(message, (Segment(0, (len(message),)),)))
        if len(jobs) == 1:
            yield from jobs[0]
        else:
            # If these jobs were yielded one after another, each would advance only when a later bucket arrives.
            run_overlapped(jobs)
