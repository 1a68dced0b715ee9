"""Averages buckets as DDP does without a hook, for the steps in which the hook `auto` has chosen not to compress."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ..runtime.executor import Job, Works
from ..runtime.transport import Transport, all_reduce_bytes


class PlainAllReduce:
    """
    Averages buckets with the backend's own all-reduce, uncompressed, and without going through `BucketPipeline`, which
    schedules the communication of the built-in hooks. One object serves one backward pass.

    This saves host time on gloo, where the buckets are small and many, so that the pipeline's cost for each bucket
    adds up.

    Args:
        group: The process group on which the all-reduces run.
        transport: Used only to count the bytes.
    """

    def __init__(self, group: dist.ProcessGroup, transport: Transport) -> None:
        self._group, self._transport = group, transport
        self.started = Works()

    def __call__(self, buffer: Tensor) -> torch.futures.Future:
        """Starts to average `buffer` over the ranks, in place, and returns a future of the result."""
        transport = self._transport
        transport.count(all_reduce_bytes(buffer, transport.size), transport.all_reduce_fraction)
        self.started.append(work := self._group.allreduce([buffer.div_(transport.size)]))
        return work.get_future().then(lambda future: future.value()[0])

    def last_jobs(self) -> Iterator[Job]:
        """
        Yields one job (a generator of collectives), which hands its runner all the all-reduces that this object has
        started, to wait for.

        The job runs after the last bucket, so that the measured waiting time includes those all-reduces.
        """
        yield iter([self.started])
