"""Averages buckets as DDP itself does, for the steps in which `auto` has chosen no hook."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ..runtime.executor import Job, Works
from ..runtime.transport import Transport, all_reduce_bytes


class PlainAllReduce:
    """
    Sends buckets straight to the backend's all-reduce, for one backward pass.

    On gloo the buckets are small and many, so the cost of taking each bucket through the pipeline would add up.

    Args:
        group: DDP's process group.
        transport: Counts the bytes.
    """

    def __init__(self, group: dist.ProcessGroup, transport: Transport) -> None:
        self._group, self._transport = group, transport
        self.started = Works()

    def __call__(self, buffer: Tensor) -> torch.futures.Future:
        transport = self._transport
        transport.count(all_reduce_bytes(buffer, transport.size), transport.all_reduce_fraction)
        self.started.append(work := self._group.allreduce([buffer.div_(transport.size)]))
        return work.get_future().then(lambda future: future.value()[0])

    def last_jobs(self) -> Iterator[Job]:
        """Yields the job that waits for all of these all-reduces, so that the statistics count that wait."""
        yield iter([self.started])
