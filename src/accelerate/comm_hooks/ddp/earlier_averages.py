"""
Keeps a lossy hook from encoding an average again when a loop accumulates without `no_sync`.

DDP then hands over the last average plus the new gradient. The average is taken out first, and added back afterwards.
"""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ..averaging.base import GradientSync
from ..averaging.bucket import Bucket, ParameterSpec
from ..averaging.loop import LoopWatch
from ..collectives.memory_order import flatten
from ..runtime.clock import is_capturing
from ..runtime.digests import checksum, differ
from ..runtime.executor import Job, Works
from ..runtime.torch_internals import after_backward
from ..runtime.transport import Transport


class EarlierAverages:
    """
    Copies the gradients that the loop has kept, for one sync.

    Whether a gradient has been kept is something that each rank sees for itself: one rank alone may skip its optimizer
    step, or may be the only one to take it. So the ranks vote in every sync, with one byte, and the averages are taken
    out only if all ranks have some. A rank that has none knows the outcome, and does not wait for the vote.

    Args:
        count: The number of the model's parameters.
    """

    def __init__(self, loop: LoopWatch, transport: Transport, device: torch.device, count: int) -> None:
        self._loop, self._transport, self._device, self._count = loop, transport, device, count
        # The statistics count payload, and the vote is smaller than any message's header.
        self._voters = Transport(transport.group, device=device)
        self._has_none, self._open_vote = torch.zeros(1, dtype=torch.uint8, device=device), Works()
        self._copies: dict[ParameterSpec, Tensor] = {}
        loop.observers.append(self._copy)

    def _copy(self, kept: list[ParameterSpec]) -> None:
        self._copies = {s: s.parameter.grad.detach().clone() for s in kept if s.parameter.grad is not None}

    def begin(self, sync: GradientSync, is_lossy: bool) -> bool:
        """Called with the first bucket, in the backward pass. Returns whether there may be anything to take out."""
        self._loop.look()
        if sync.joined:
            self._copies.clear()
        self._is_lossy = is_lossy
        self._due = {spec: copy for spec, copy in self._copies.items() if spec in self._loop.unstepped}
        if self._copies:
            # Until then, a side stream may be reading them.
            after_backward(self._copies.clear)
        return bool(self._due)

    def take_out(self, bucket: Bucket, sync: GradientSync) -> None:
        """Called before the bucket is sent."""
        if bucket.is_first:
            if self._is_lossy and not sync.is_plain and self._all_ranks_have_some():
                self._zero_those_that_differ()
            else:
                self._due = {}
        for spec, where in bucket.layout.slices.items() if self._due else ():
            if spec in self._due:
                sync.take_out(bucket.buffer[where], flatten(self._due.pop(spec), spec.order))

    def last_jobs(self) -> Iterator[Job]:
        """The job that waits for the vote, if this rank has not needed its outcome. Call it after the last bucket."""
        vote, self._open_vote = self._open_vote, Works()
        if vote:
            yield iter([vote])

    def _all_ranks_have_some(self) -> bool:
        vote = self._voters.all_reduce(self._has_none.fill_(not self._due), dist.ReduceOp.MAX)
        if not self._due:
            self._open_vote.append(vote)
            return False
        vote.wait()
        # The host cannot read during a capture, in which all ranks record the same loop.
        return is_capturing(self._device) or not self._has_none.item()

    def _zero_those_that_differ(self) -> None:
        """A gradient that the script has changed on only some ranks must be averaged whole, as plain DDP would."""
        checksums = torch.zeros(self._count, dtype=torch.int64, device=self._device)
        for spec, copy in self._due.items():
            checksums[spec.index] = checksum(copy)
        differs = differ(checksums, self._transport)
        for spec, copy in self._due.items():
            copy.masked_fill_(differs[spec.index].to(copy.device), 0)
