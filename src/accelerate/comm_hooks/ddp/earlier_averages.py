"""
Keeps a lossy hook from compressing the same average twice, when a loop accumulates gradients without `no_sync`.

In such a loop, DDP hands the hook the previous average plus the new gradient. Compressing that sum would add an error
to the previous average in every backward pass. So only the new gradient is sent:

1. When the backward pass starts, each `.grad` that still holds an average is copied.
2. The ranks vote on whether all of them have such copies, and check that their copies are equal.
3. Each copy is subtracted from its bucket before the bucket is sent.
4. `GradientSync.add_back` adds the copies to the new averages.
"""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ..averaging.base import GradientSync
from ..averaging.bucket import Bucket, ParameterSpec
from ..averaging.gradient_use import GradientUseTracker
from ..collectives.memory_order import flatten
from ..runtime.clock import is_capturing
from ..runtime.digests import checksum, differs_between_ranks
from ..runtime.executor import Job, Works
from ..runtime.torch_internals import after_backward
from ..runtime.transport import Transport


class EarlierAverages:
    """
    Subtracts the previous backward pass's averages from the buckets, if the training loop accumulates gradients
    without `no_sync`, so that each bucket holds the old average plus a new gradient.

    A lossy hook then compresses only the new gradient. The averages are added back at the end of the pass.

    Each rank sees only for itself whether the loop has kept a gradient: one rank alone may skip its optimizer step, or
    may be the only rank to take the step. So in every compressed pass the ranks vote with a one-byte all-reduce, and
    the averages are subtracted only if all ranks have kept some averages. A rank that has none knows the outcome
    already, and does not wait for the vote before it sends its buckets.

    Args:
        gradient_use: Reports which gradients the loop has kept.
        count: The number of parameters that DDP averages.
    """

    def __init__(
        self, gradient_use: GradientUseTracker, transport: Transport, device: torch.device, count: int
    ) -> None:
        self._gradient_use, self._transport, self._device, self._count = gradient_use, transport, device, count
        # The vote has a transport of its own, which counts no bytes. The statistics count only payload, and the vote
        # is smaller than any message's header.
        self._voters = Transport(transport.group, device=device)
        self._has_none, self._open_vote = torch.zeros(1, dtype=torch.uint8, device=device), Works()
        self._copies: dict[ParameterSpec, Tensor] = {}
        gradient_use.observers.append(self._copy)

    def _copy(self, kept: list[ParameterSpec]) -> None:
        """Copies the gradients of the parameters `kept`, before the backward pass adds new gradients to them."""
        self._copies = {s: s.parameter.grad.detach().clone() for s in kept if s.parameter.grad is not None}

    def begin(self, sync: GradientSync, is_lossy: bool) -> bool:
        """
        Selects the earlier averages to subtract from the buckets in this backward pass, and returns whether this rank
        has any. They are copies of the `.grad` values that the training loop has kept for accumulation.

        Called with the first bucket, on the thread of the backward pass. A copy is skipped if an optimizer has stepped
        its parameter since the copy was made. `is_lossy` says whether the hook rounds anything. `sync` is the record
        of this pass. A rank that has run out of batches under torch's `Join` selects nothing.
        """
        self._gradient_use.inspect_gradients()
        if sync.joined:
            self._copies.clear()
        self._is_lossy = is_lossy
        self._due = {spec: copy for spec, copy in self._copies.items() if spec in self._gradient_use.unstepped}
        if self._copies:
            # The copies are freed only after the backward pass, because a side stream may be reading them until then.
            after_backward(self._copies.clear)
        return bool(self._due)

    def take_out(self, bucket: Bucket, sync: GradientSync) -> None:
        """
        Subtracts the previous backward pass's averages from the accumulated gradients in `bucket`, just before the
        bucket is sent, so that only the new gradients are compressed.

        Each subtraction is recorded in `sync`, the record of this pass, which adds the averages back later. Nothing is
        subtracted unless the hook compresses in this pass and every rank has kept such averages. At the first bucket
        of a compressed pass, the ranks check the latter with an all-reduce, which blocks only on a rank that has kept
        some.
        """
        if bucket.is_first:
            if self._is_lossy and not sync.is_plain and self._all_ranks_have_some():
                self._zero_those_that_differ()
            else:
                self._due = {}
        if not self._due:
            return
        for spec, where in bucket.layout.slices.items():
            if spec in self._due:
                sync.take_out(bucket.buffer[where], flatten(self._due.pop(spec), spec.order))

    def last_jobs(self) -> Iterator[Job]:
        """
        Yields a job (a generator of collectives) that waits for the one-byte all-reduce by which the ranks learn
        whether all of them are accumulating gradients.

        Yields nothing if this rank has waited already, or has started no such all-reduce in this backward pass. Call
        it after the last bucket.
        """
        vote, self._open_vote = self._open_vote, Works()
        if vote:
            yield iter([vote])

    def _all_ranks_have_some(self) -> bool:
        """
        Returns whether every rank has kept averaged gradients from the previous backward pass, to subtract before
        sending.

        Every rank must call this method, which starts a one-byte all-reduce. A rank that has kept none returns `False`
        at once. Any other rank waits for the all-reduce. During a CUDA graph capture, such a rank returns `True`
        without reading the result.
        """
        vote = self._voters.all_reduce(self._has_none.fill_(not self._due), dist.ReduceOp.MAX)
        if not self._due:
            self._open_vote.append(vote)
            return False
        vote.wait()
        # The host cannot read the vote while a CUDA graph is captured. All ranks capture the same loop, so they agree.
        return is_capturing(self._device) or not self._has_none.item()

    def _zero_those_that_differ(self) -> None:
        """
        Zeroes each saved copy of the previous backward pass's averaged gradient that is not the same on all ranks. The
        copies are subtracted from the buckets before sending, so nothing is then subtracted for that parameter.

        The script may have changed a gradient on only some ranks. That change must be averaged, as under plain DDP.
        Every rank must call this method, which all-reduces checksums.
        """
        checksums = torch.zeros(self._count, dtype=torch.int64, device=self._device)
        for spec, copy in self._due.items():
            checksums[spec.index] = checksum(copy)
        differs = differs_between_ranks(checksums, self._transport)
        for spec, copy in self._due.items():
            copy.masked_fill_(differs[spec.index].to(copy.device), 0)
