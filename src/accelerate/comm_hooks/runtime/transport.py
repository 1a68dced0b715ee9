"""Moves tensors between the ranks of one process group, and counts the bytes."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import compress
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from .buffers import ALIGNMENT, Buffers, aligned
from .clock import has_streams
from .executor import Work, Works
from .gloo import SILENT_TAG, hang_up, is_gloo, open_gloo, shared_name
from .subgroups import open_subgroups, shared_subgroups
from .topology import Topology
from .torch_internals import all_gather_into, reduce_scatter_into


# Called with the intra-node and the inter-node bytes that this rank sends.
ByteCounter = Callable[[float, float], None]
_EXCHANGE_TAG = SILENT_TAG + 1
# Up to this size, two ranks on gloo swap: one exchange, where its ring takes many. It needs a copy's memory.
_SWAP_BYTES = 2**20
_COMBINE: dict[object, Callable] = {dist.ReduceOp.SUM: torch.add, dist.ReduceOp.MAX: torch.maximum}
_CPU = torch.device("cpu")
_ALL_TO_ALL_OPTIONS = dist.AllToAllOptions()


@cache
def _all_reduce_options(operation: dist.ReduceOp.RedOpType) -> dist.AllreduceOptions:
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp(operation)
    return options


def all_reduce_bytes(tensor: Tensor, world_size: int) -> float:
    """What a rank sends on average: a dense tensor goes by a ring or a tree, and a sparse one to every peer."""
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return (world_size - 1) * (tensor.values().nbytes + tensor.indices().nbytes)
    return 2 * (world_size - 1) / world_size * tensor.nbytes


class Peers(Protocol):
    """Ranks that can all-reduce, on one process group or on several in turn."""

    @property
    def rank(self) -> int: ...

    def all_reduce(self, tensor: Tensor, operation: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Work: ...


class _Then(NamedTuple):
    """An operation, and what to do with its result once it is over."""

    work: Work
    finish: Callable[[], object]

    def wait(self) -> None:
        self.work.wait()
        self.finish()


class Channel:
    """
    Starts exchanges of shards on one process group. Each method returns at once, with a handle to wait on.

    CPU tensors on gloo travel by its sends, in shards of any sizes. All others go by the backend's collectives, whose
    shards must be equal.

    Args:
        topology: That of the group's ranks.
        sends_cpu_tensors: Whether gloo carries CPU tensors.

    Attributes:
        swaps_started: Counts the exchanges by gloo's sends on all channels, as torch keeps no record of them. Another
            thread reads it to tell one long wait from many short ones.
    """

    swaps_started = 0

    def __init__(
        self, group: dist.ProcessGroup, topology: Topology, count: ByteCounter, sends_cpu_tensors: bool
    ) -> None:
        self.group, self.topology = group, topology
        self.rank, self.size = group.rank(), group.size()
        self.ring_fraction = topology.ring_fraction(self.rank)
        self.buffers = Buffers()
        self._count = count
        self._sends_cpu_tensors = sends_cpu_tensors
        self._is_remote = [node != topology.node_of[self.rank] for node in topology.node_of]

    def sends_directly(self, tensor: Tensor) -> bool:
        """Whether `tensor` travels by gloo's own sends and receives, which take only CPU tensors."""
        return self._sends_cpu_tensors and tensor.is_cpu

    def all_to_all(self, received: Tensor, sent: Tensor, sizes: list[int]) -> Work:
        """Sends `sizes[r]` bytes of `sent` to rank `r`. `received` takes every rank's, end to end."""
        self._count_each(sizes)
        if self.sends_directly(sent):
            return self._swap(received.view(self.size, sizes[self.rank]).unbind(), sent.split(sizes))
        return self.group.alltoall_base(received, sent, [], [], _ALL_TO_ALL_OPTIONS)

    def reduce_scatter(self, received: Tensor, sent: Tensor) -> Work:
        """The backend's own, which sums equal shards."""
        self.count((self.size - 1) * received.nbytes, self.ring_fraction)
        return reduce_scatter_into(self.group, received, sent)

    def all_gather(self, received: Tensor, sent: Tensor, sizes: list[int]) -> Work:
        """Rank `r` sends `sizes[r]` elements, and `received` takes them end to end. `sent` may be its part of that."""
        if self.sends_directly(sent):
            self._count_each([sent.nbytes] * self.size)
            return self._swap(received.split(sizes), [sent] * self.size)
        self.count((self.size - 1) * sent.nbytes, self.ring_fraction)
        if has_streams(sent.device):
            return all_gather_into(self.group, received, sent)
        return self.group.allgather([list(received.split(sizes))], [sent])

    def gather_vectors(self, own: Tensor) -> tuple[Work, Tensor]:
        """Starts to gather a short vector from each rank. Returns the handle, and the result `[ranks, length]`."""
        room = aligned(own.nbytes) // own.itemsize
        everyone = own.new_zeros(self.size, room)
        everyone[self.rank, : len(own)] = own
        return self.all_gather(everyone.view(-1), everyone[self.rank], [room] * self.size), everyone[:, : len(own)]

    def connect(self, device: torch.device, uses_all_to_all: bool) -> None:
        """Has NCCL take its connections' memory now, and not in the first backward, when a job fills the GPU."""
        nothing = torch.zeros(self.size * ALIGNMENT, dtype=torch.uint8, device=device)
        if not self.sends_directly(nothing):
            silent, sizes = Channel(self.group, self.topology, _uncounted, False), [ALIGNMENT] * self.size
            silent.all_gather(torch.empty_like(nothing), nothing[:ALIGNMENT], sizes).wait()
            if uses_all_to_all:
                silent.all_to_all(torch.empty_like(nothing), nothing, sizes).wait()

    def count(self, amount: float, fraction_between_nodes: float) -> None:
        """Counts bytes that the backend sends for this rank."""
        self._count(amount * (1 - fraction_between_nodes), amount * fraction_between_nodes)

    def _count_each(self, amounts: list[int]) -> None:
        """Counts the bytes that go to each rank."""
        remote = sum(compress(amounts, self._is_remote))
        self._count(sum(amounts) - amounts[self.rank] - remote, remote)

    def _swap(self, received: Sequence[Tensor], sent: Sequence[Tensor]) -> Work:
        """
        Sends `sent[r]` to each rank `r`, and fills `received[r]` from it.

        gloo sends only once the receiver has said that it is ready, and its own collectives say so behind their data,
        which leaves one direction of the link idle. Asking to receive first keeps both busy.
        """
        Channel.swaps_started += 1
        group, peers = self.group, [(self.rank + offset) % self.size for offset in range(1, self.size)]
        works = Works(group.recv([received[r]], r, _EXCHANGE_TAG) for r in peers[::-1] if received[r].numel())
        works += [group.send([sent[r]], r, _EXCHANGE_TAG) for r in peers if sent[r].numel()]
        if received[self.rank].data_ptr() != sent[self.rank].data_ptr():
            received[self.rank].copy_(sent[self.rank])
        return works


def _uncounted(intra_node: float, inter_node: float) -> None:
    return


class Transport(Channel):
    """
    The channel of all ranks, which can also all-reduce, broadcast, and give channels within and between nodes.

    Args:
        topology: By default, all ranks share one node.
        device: Where most tensors are.
        private_if_gloo: On gloo, it then has groups of its own, for a worker thread whose collectives would race with
            DDP's. All ranks must construct it together.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        topology: Topology | None = None,
        count: ByteCounter = _uncounted,
        device: torch.device = _CPU,
        private_if_gloo: bool = False,
    ) -> None:
        topology = topology or Topology((0,) * group.size())
        self.device, self.is_gloo = device, is_gloo(group, device)
        self.is_private = private_if_gloo and self.is_gloo
        own = open_gloo(group, device, shared_name(group, device)) if self.is_private else group
        super().__init__(own, topology, count, is_gloo(group, _CPU))
        self.all_reduce_fraction = topology.all_reduce_fraction(self.rank, self.is_gloo)
        has_own = self.is_private and topology.is_hierarchical
        self._private_subgroups = open_subgroups(group, topology, device) if has_own else ()

    @cached_property
    def levels(self) -> tuple[Channel, Channel]:
        """The channel within this rank's node, and that of its rail. All ranks must first ask for them together."""
        node, rail = self._private_subgroups or shared_subgroups(self.group, self.topology, self.device)
        channel = partial(Channel, count=self._count, sends_cpu_tensors=self._sends_cpu_tensors)
        return channel(node, Topology((0,) * node.size())), channel(rail, Topology(tuple(range(rail.size()))))

    def all_reduce(self, tensor: Tensor, operation: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Work:
        self.count(all_reduce_bytes(tensor, self.size), self.all_reduce_fraction)
        if self.size == 2 and operation in _COMBINE and self._swaps_faster(tensor):
            # Both ranks combine in the order of the ranks, which sets the bits of a NaN.
            both = [tensor if rank == self.rank else torch.empty_like(tensor) for rank in range(2)]
            return _Then(self._swap(both, [tensor] * 2), partial(_COMBINE[operation], *both, out=tensor))
        numbers = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return self.group.allreduce([numbers], _all_reduce_options(operation))

    def _swaps_faster(self, tensor: Tensor) -> bool:
        """Whether two ranks should send each other all of `tensor`, in place of gloo's all-reduce."""
        if not self.sends_directly(tensor) or tensor.is_sparse or not tensor.numel():
            return False
        # gloo adds 16-bit floats one at a time, which takes ten times as long as torch's vectorised addition.
        return tensor.nbytes <= _SWAP_BYTES or tensor.dtype in (torch.float16, torch.bfloat16)

    def agree_on_largest(self, values: Tensor) -> Work:
        """Starts to replace each of a few `values` with the largest that any rank has in its place."""
        if self.size == 2 or not self.sends_directly(values):
            return self.all_reduce(values, dist.ReduceOp.MAX)
        # gloo's all-reduce passes the values around a ring twice. Gathering them takes one trip.
        work, everyone = self.gather_vectors(values)
        return _Then(work, partial(torch.amax, everyone, 0, out=values))

    def broadcast(self, tensor: Tensor, source: int) -> Work:
        self._count_each([tensor.nbytes * (source == self.rank)] * self.size)
        return self.group.broadcast(tensor, source)

    def free_buffers(self) -> None:
        """Frees the GPU memory that this transport keeps for its next exchanges."""
        for channel in (self, *vars(self).get("levels", ())):
            channel.buffers.clear()

    def hang_up(self) -> None:
        """Fails every operation on its private groups, here and on the peers."""
        for group in (self.group, *self._private_subgroups) if self.is_private else ():
            hang_up(group)
