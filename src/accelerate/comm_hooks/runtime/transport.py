"""Moves tensors within one process group, and counts the bytes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .clock import span
from .executor import Work
from .gloo import SILENT_TAG, is_gloo


_EXCHANGE_TAG = SILENT_TAG + 1
# Up to this size, two ranks on gloo swap and add: one trip, where its ring takes many. It needs a copy's memory.
_SWAP_BYTES = 2**20


def all_reduce_bytes(tensor: Tensor, world_size: int) -> float:
    """What one rank sends: a ring's share of a dense tensor, or a sparse one to every peer."""
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return (world_size - 1) * (tensor.values().nbytes + tensor.indices().nbytes)
    return 2 * (world_size - 1) / world_size * tensor.nbytes


class _Works(list[Work]):
    """Several operations, waited for as one."""

    def wait(self) -> None:
        for work in self:
            work.wait()


class _Sum(NamedTuple):
    """A swap between two ranks, summed once it is over. Both add in the same order, which sets the bits of a NaN."""

    swap: _Works
    both: Tensor
    out: Tensor

    def wait(self) -> None:
        self.swap.wait()
        torch.add(self.both[0], self.both[1], out=self.out)


class Transport:
    """
    Starts the backend's collectives on one process group. Each method returns at once, with a handle to wait on.

    Args:
        count: Called with the bytes that this rank sends in each.
    """

    def __init__(self, group: dist.ProcessGroup, count: Callable[[float], None] = lambda amount: None) -> None:
        self.group = group
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._count = count
        self._cpu_is_gloo = not isinstance(group, dist.ProcessGroup) or is_gloo(group, torch.device("cpu"))

    def all_reduce(self, tensor: Tensor, operation: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Work:
        self._count(all_reduce_bytes(tensor, self.size))
        if operation == dist.ReduceOp.SUM and self._prefers_swap(tensor):
            both = tensor.new_empty(2, *tensor.shape)
            with span("exchange"):
                return _Sum(self._swap(both.unbind(), [tensor] * 2), both, tensor)
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(operation)
        with span("exchange"):
            return self.group.allreduce([torch.view_as_real(tensor) if tensor.is_complex() else tensor], options)

    def _prefers_swap(self, tensor: Tensor) -> bool:
        is_pair = self.size == 2 and tensor.is_cpu and self._cpu_is_gloo
        return is_pair and not tensor.is_sparse and 0 < tensor.nbytes <= _SWAP_BYTES

    def _swap(self, received: Sequence[Tensor], sent: Sequence[Tensor]) -> _Works:
        """
        Sends `sent[r]` to each rank `r`, and fills `received[r]` from it.

        gloo sends only once the receiver has said that it is ready, and its own collectives say so behind their data,
        which leaves one direction of the link idle. Asking to receive first keeps both busy.
        """
        peers = [(self.rank + offset) % self.size for offset in range(1, self.size)]
        works = _Works(self.group.recv([received[p]], p, _EXCHANGE_TAG) for p in peers[::-1] if received[p].numel())
        works += [self.group.send([sent[p]], p, _EXCHANGE_TAG) for p in peers if sent[p].numel()]
        received[self.rank].copy_(sent[self.rank])
        return works

    def all_to_all(self, received: Tensor, sent: Tensor, sizes: list[int]) -> Work:
        """Sends `sizes[r]` elements of `sent` to rank `r`. `received` is `[ranks, sizes[own rank]]`."""
        self._count(sent.nbytes - received[0].nbytes)
        with span("exchange"):
            if sent.is_cpu and self._cpu_is_gloo:
                return self._swap(received.unbind(), sent.split(sizes))
            own = [sizes[self.rank]] * self.size
            return self.group.alltoall_base(received.view(-1), sent, own, sizes, dist.AllToAllOptions())

    def all_gather(self, received: Tensor, sent: Tensor) -> Work:
        """`received` is `[ranks, length]`."""
        self._count(sent.nbytes * (self.size - 1))
        with span("exchange"):
            if sent.is_cpu and self._cpu_is_gloo:
                return self._swap(received.unbind(), [sent] * self.size)
            return self.group.allgather([list(received)], [sent])

    def all_gather_uneven(self, received: Tensor, sent: Tensor, sizes: list[int]) -> Work:
        """Rank `r` sends `sizes[r]` elements, and `received` takes them end to end."""
        self._count(sent.nbytes * (self.size - 1))
        with span("exchange"):
            if sent.is_cpu and self._cpu_is_gloo:
                return self._swap(received.split(sizes), [sent] * self.size)
            # Not every backend's all-gather takes uneven sizes.
            own = [len(sent)] * self.size
            return self.group.alltoall_base(received, sent.repeat(self.size), sizes, own, dist.AllToAllOptions())

    def broadcast(self, tensor: Tensor, source: int) -> Work:
        self._count(tensor.nbytes * (self.size - 1) * (source == self.rank))
        with span("exchange"):
            return self.group.broadcast(tensor, source)
