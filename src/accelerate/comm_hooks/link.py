"""The collectives that reducers use, and the private gloo groups that they run on."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .stats import span
from .torch_internals import group_backend, group_store, group_timeout


# A tag that nothing is ever sent under.
SILENT_TAG = 2**30
_EXCHANGE_TAG = SILENT_TAG + 1
# Up to this size, two ranks on gloo swap and add: one trip, where its ring takes many. It needs a copy's memory.
_SWAP_BYTES = 2**20


def is_gloo(group: Any, device: torch.device) -> bool:
    return f"{device.type}:gloo" in dist.get_backend_config(group).split(",")


def shared_name(group: Any, device: torch.device) -> str:
    """A name that the ranks agree on, and that no earlier group or restart has left in the store."""
    token = torch.tensor(list(os.urandom(8)), dtype=torch.uint8, device=device)
    group.broadcast(token, 0).wait()
    return f"comm_hooks/{bytes(token.tolist()).hex()}"


def open_gloo(group: Any, device: torch.device, name: str) -> Any:
    """
    A gloo group of the same ranks and timeout. Unlike one from `new_group`, it needs no outside rank to take part,
    outlives `destroy_process_group`, and closes when it is dropped.
    """
    store = dist.PrefixStore(name, group_store(group))
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), group_timeout(group, device))


def hang_up(gloo: Any) -> None:
    """Fails every pending operation, here and on the peers. gloo has no abort, but does this when a wait times out."""
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        with suppress(RuntimeError):
            gloo.recv([torch.empty(1, device="cpu")], peer, SILENT_TAG).wait(timedelta(milliseconds=1))


def hang_up_default_group() -> None:
    cpu = torch.device("cpu")
    if dist.is_initialized() and is_gloo(dist.group.WORLD, cpu):
        hang_up(group_backend(dist.group.WORLD, cpu))


def all_reduce_bytes(tensor: Tensor, world_size: int) -> float:
    """What one rank sends: a ring's share of a dense tensor, or a sparse one to every peer."""
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return (world_size - 1) * (tensor.values().nbytes + tensor.indices().nbytes)
    return 2 * (world_size - 1) / world_size * tensor.nbytes


class _Works(list):
    def wait(self) -> None:
        for work in self:
            work.wait()


class _Sum(NamedTuple):
    """Both ranks add in the same order, which decides the bits of a NaN."""

    swap: _Works
    both: Tensor
    out: Tensor

    def wait(self) -> None:
        self.swap.wait()
        torch.add(self.both[0], self.both[1], out=self.out)


class Link:
    """Starts collectives on one group, and reports the bytes that this rank sends. Each call returns its `Work`."""

    def __init__(self, group: Any, count: Callable[[float], None]) -> None:
        self.group = group
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._count = count
        self._cpu_is_gloo = not isinstance(group, dist.ProcessGroup) or is_gloo(group, torch.device("cpu"))

    def all_reduce(self, tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> Any:
        self._count(all_reduce_bytes(tensor, self.size))
        if operation == dist.ReduceOp.SUM and self._prefers_swap(tensor):
            both = tensor.new_empty(2, *tensor.shape)
            with span("exchange"):
                return _Sum(self._swap(both.unbind(), [tensor] * 2), both, tensor)
        options = dist.AllreduceOptions()
        options.reduceOp = operation
        with span("exchange"):
            return self.group.allreduce([torch.view_as_real(tensor) if tensor.is_complex() else tensor], options)

    def _prefers_swap(self, tensor: Tensor) -> bool:
        is_pair = self.size == 2 and tensor.is_cpu and self._cpu_is_gloo
        return is_pair and not tensor.is_sparse and 0 < tensor.nbytes <= _SWAP_BYTES

    def _swap(self, received: Sequence[Tensor], sent: Sequence[Tensor]) -> _Works:
        """
        gloo sends only once the receiver has said that it is ready, and its own collectives say so behind their data,
        which leaves one direction of the link idle. Asking to receive first keeps both busy.
        """
        peers = [(self.rank + offset) % self.size for offset in range(1, self.size)]
        works = _Works(self.group.recv([received[p]], p, _EXCHANGE_TAG) for p in peers[::-1] if received[p].numel())
        works += [self.group.send([sent[p]], p, _EXCHANGE_TAG) for p in peers if sent[p].numel()]
        received[self.rank].copy_(sent[self.rank])
        return works

    def all_to_all(self, received: Tensor, sent: Tensor, sizes: list[int]) -> Any:
        """Sends `sizes[r]` elements of `sent` to rank `r`. `received` is `[ranks, sizes[own rank]]`."""
        self._count(sent.nbytes - received[0].nbytes)
        with span("exchange"):
            if sent.is_cpu and self._cpu_is_gloo:
                return self._swap(received.unbind(), sent.split(sizes))
            own = [sizes[self.rank]] * self.size
            return self.group.alltoall_base(received.view(-1), sent, own, sizes, dist.AllToAllOptions())

    def all_gather(self, received: Tensor, sent: Tensor) -> Any:
        """`received` is `[ranks, length]`."""
        self._count(sent.nbytes * (self.size - 1))
        with span("exchange"):
            if sent.is_cpu and self._cpu_is_gloo:
                return self._swap(received.unbind(), [sent] * self.size)
            return self.group.allgather([list(received)], [sent])

    def all_gather_uneven(self, received: Tensor, sent: Tensor, sizes: list[int]) -> Any:
        """Rank `r` sends `sizes[r]` elements, and `received` takes them end to end."""
        self._count(sent.nbytes * (self.size - 1))
        with span("exchange"):
            if sent.is_cpu and self._cpu_is_gloo:
                return self._swap(received.split(sizes), [sent] * self.size)
            # Not every backend's all-gather takes uneven sizes.
            own = [len(sent)] * self.size
            return self.group.alltoall_base(received, sent.repeat(self.size), sizes, own, dist.AllToAllOptions())

    def broadcast(self, tensor: Tensor, source: int) -> Any:
        self._count(tensor.nbytes * (self.size - 1) * (source == self.rank))
        with span("exchange"):
            return self.group.broadcast(tensor, source)
