"""Moves tensors between the ranks of one process group, and counts the bytes."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .batched import copy_each
from .clock import has_streams, profiler_range
from .executor import Work, Works
from .gloo import SILENT_TAG, is_gloo
from .topology import Topology
from .torch_internals import all_gather_into


# Called with the intra-node and the inter-node bytes that this rank sends.
ByteCounter = Callable[[float, float], None]
_EXCHANGE_TAG = SILENT_TAG + 1
# Up to this size, two ranks on gloo swap and add: one exchange, where its ring takes many. It needs a copy's memory.
_SWAP_BYTES = 2**20


def all_reduce_bytes(tensor: Tensor, world_size: int) -> float:
    """What one rank sends: a dense tensor goes round a ring, and a sparse one to every peer."""
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return (world_size - 1) * (tensor.values().nbytes + tensor.indices().nbytes)
    return 2 * (world_size - 1) / world_size * tensor.nbytes


def _is_gloo(group: dist.ProcessGroup, device: torch.device) -> bool:
    """As `is_gloo`, but also for a group from `open_gloo`, which is a bare backend."""
    return not isinstance(group, dist.ProcessGroup) or is_gloo(group, device)


class _Then(NamedTuple):
    """An operation, and what to do with its result once it is over."""

    work: Work
    finish: Callable[[], object]

    def wait(self) -> None:
        self.work.wait()
        self.finish()


class Subgroup:
    """
    Starts exchanges among some ranks of a process group. Each method returns at once, with a handle to wait on.

    It opens no process group of its own, so a failure reaches every rank, and no two communicators can deadlock. In
    return, all ranks of `group` must make the same calls, each on the subgroup that it is in.

    Args:
        members: Ranks of `group`, this one among them. `rank`, `size` and the methods' arguments count in this list.
    """

    def __init__(
        self, group: dist.ProcessGroup, members: Sequence[int], topology: Topology, count: ByteCounter
    ) -> None:
        self.group = group
        self.topology = topology
        self.rank = members.index(group.rank())
        self.size = len(members)
        self._members = members
        self._count = count
        self._is_remote = [topology.node_of[member] != topology.node_of[group.rank()] for member in members]
        self._cpu_is_gloo = _is_gloo(group, torch.device("cpu"))

    def all_to_all(self, received: Tensor, sent: Tensor, sizes: list[int]) -> Work:
        """Sends `sizes[r]` elements of `sent` to rank `r`. `received` is `[ranks, sizes[own rank]]`."""
        self._count_each(size * sent.element_size() for size in sizes)
        with profiler_range("exchange"):
            if self._uses_backend(sent):
                return self._all_to_all(received.view(-1), [sizes[self.rank]] * self.size, sent, sizes)
            return self._swap(received.unbind(), sent.split(sizes))

    def all_gather(self, received: Tensor, sent: Tensor) -> Work:
        """`received` is `[ranks, length]`."""
        if not self._uses_backend(sent):
            return self.all_gather_uneven(received.view(-1), sent.view(-1), [sent.numel()] * self.size)
        self._count_each([sent.nbytes] * self.size)
        with profiler_range("exchange"):
            if has_streams(sent.device):
                return all_gather_into(self.group, received, sent)
            return self.group.allgather([list(received)], [sent])

    def all_gather_uneven(self, received: Tensor, sent: Tensor, sizes: list[int]) -> Work:
        """Rank `r` sends `sizes[r]` elements, and `received` takes them end to end."""
        self._count_each([sent.nbytes] * self.size)
        with profiler_range("exchange"):
            if self._uses_backend(sent):
                # Not every backend's all-gather takes uneven sizes.
                return self._all_to_all(received, sizes, sent.repeat(self.size), [len(sent)] * self.size)
            return self._swap(received.split(sizes), [sent] * self.size)

    def sends_directly(self, tensor: Tensor) -> bool:
        """Whether `tensor` travels by gloo's own sends and receives, which take only CPU tensors."""
        return tensor.is_cpu and self._cpu_is_gloo

    def _uses_backend(self, tensor: Tensor) -> bool:
        """Whether `tensor` travels by the backend's collectives, which involve every rank of the group."""
        return self.size == self.group.size() and not self.sends_directly(tensor)

    def _count_each(self, amounts: Iterable[float]) -> None:
        """Counts the bytes that go to each member."""
        totals = [0.0, 0.0]
        for rank, amount in enumerate(amounts):
            totals[self._is_remote[rank]] += amount * (rank != self.rank)
        self._count(*totals)

    def _all_to_all(self, received: Tensor, in_sizes: list[int], sent: Tensor, out_sizes: list[int]) -> Work:
        return self.group.alltoall_base(received, sent, in_sizes, out_sizes, dist.AllToAllOptions())

    def _swap(self, received: Sequence[Tensor], sent: Sequence[Tensor]) -> Work:
        """
        Sends `sent[r]` to each rank `r`, and fills `received[r]` from it.

        gloo sends only once the receiver has said that it is ready, and its own collectives say so behind their data,
        which leaves one direction of the link idle. Asking to receive first keeps both busy.
        """
        group, own = self.group, sent[self.rank]
        if not self.sends_directly(own) and _is_gloo(group, own.device):
            return self._swap_among_all(received, sent)
        peers = [(self.rank + offset) % self.size for offset in range(1, self.size)]
        incoming = [(received[peer], self._members[peer]) for peer in peers[::-1] if received[peer].numel()]
        outgoing = [(sent[peer], self._members[peer]) for peer in peers if sent[peer].numel()]
        if self.sends_directly(own):
            works = Works(group.recv([tensor], peer, _EXCHANGE_TAG) for tensor, peer in incoming)
            works += [group.send([tensor], peer, _EXCHANGE_TAG) for tensor, peer in outgoing]
        else:
            # As one batch, NCCL runs them on the group's communicator, and involves no other rank.
            batch = [
                dist.P2POp(operation, tensor, dist.get_global_rank(group, peer), group)
                for operation, transfers in ((dist.irecv, incoming), (dist.isend, outgoing))
                for tensor, peer in transfers
            ]
            works = Works(dist.batch_isend_irecv(batch) if batch else ())
        if received[self.rank].data_ptr() != own.data_ptr():
            received[self.rank].copy_(own)
        return works

    def _swap_among_all(self, received: Sequence[Tensor], sent: Sequence[Tensor]) -> Work:
        """For device tensors on gloo: the whole group's all-to-all, with nothing for the ranks that are no members."""
        nothing, ranks = sent[0][:0], range(self.group.size())
        by_rank = [dict(zip(self._members, tensors)) for tensors in (received, sent)]
        places, sources = ([tensors.get(rank, nothing) for rank in ranks] for tensors in by_rank)
        in_sizes, out_sizes = ([len(tensor) for tensor in tensors] for tensors in (places, sources))
        arrived = nothing.new_empty(sum(in_sizes))
        work = self._all_to_all(arrived, in_sizes, torch.cat(sources), out_sizes)
        return _Then(work, partial(copy_each, places, arrived.split(in_sizes)))


class Transport(Subgroup):
    """
    The subgroup of all ranks, which can also start the backend's own collectives.

    Args:
        topology: By default, all ranks share one node.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        topology: Topology | None = None,
        count: ByteCounter = lambda intra_node, inter_node: None,
    ) -> None:
        super().__init__(group, range(group.size()), topology or Topology((0,) * group.size()), count)
        self.ring_fraction = self.topology.ring_fraction(self.rank)

    def subgroups(self) -> list[Subgroup]:
        """This rank's intra-node subgroup, and its inter-node one, which has one rank on each node."""
        node = self.topology.nodes[self.topology.node_of[self.rank]]
        rail = self.topology.rails[node.index(self.rank)]
        return [Subgroup(self.group, members, self.topology, self._count) for members in (node, rail)]

    def count_ring(self, amount: float) -> None:
        """Counts bytes that the backend sends round a ring of the ranks."""
        self._count(amount * (1 - self.ring_fraction), amount * self.ring_fraction)

    def all_reduce(self, tensor: Tensor, operation: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Work:
        self.count_ring(all_reduce_bytes(tensor, self.size))
        is_pair = self.size == 2 and self.sends_directly(tensor) and not tensor.is_sparse
        if operation == dist.ReduceOp.SUM and is_pair and 0 < tensor.nbytes <= _SWAP_BYTES:
            both = tensor.new_empty(2, *tensor.shape)
            with profiler_range("exchange"):
                # Both add in the same order, which sets the bits of a NaN.
                return _Then(self._swap(both.unbind(), [tensor] * 2), partial(torch.add, *both, out=tensor))
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(operation)
        with profiler_range("exchange"):
            return self.group.allreduce([torch.view_as_real(tensor) if tensor.is_complex() else tensor], options)

    def broadcast(self, tensor: Tensor, source: int) -> Work:
        self._count_each([tensor.nbytes * (source == self.rank)] * self.size)
        with profiler_range("exchange"):
            return self.group.broadcast(tensor, source)
