"""
Starts collectives on a process group, and counts the bytes that this rank sends within and between machines.

`Channel` has all-to-all, all-gather and reduce-scatter. `Transport` adds all-reduce and broadcast, and provides one
`Channel` for the ranks of a machine and one for the traffic between machines.
"""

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


# Called with two numbers: the bytes that this rank sends within its machine, and the bytes that it sends to other
# machines.
ByteCounter = Callable[[float, float], None]
_EXCHANGE_TAG = SILENT_TAG + 1
# Up to this size, two ranks on gloo all-reduce by sending each other the whole tensor. That takes one exchange, where
# gloo's ring takes many, but needs memory for a copy of the tensor.
_SWAP_BYTES = 2**20
_COMBINE: dict[object, Callable] = {dist.ReduceOp.SUM: torch.add, dist.ReduceOp.MAX: torch.maximum}
_CPU = torch.device("cpu")
_ALL_TO_ALL_OPTIONS = dist.AllToAllOptions()


@cache
def _all_reduce_options(operation: dist.ReduceOp.RedOpType) -> dist.AllreduceOptions:
    """Returns the options for an all-reduce with `operation`. They are cached to save host time in each call."""
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp(operation)
    return options


def all_reduce_bytes(tensor: Tensor, world_size: int) -> float:
    """
    Returns how many bytes one rank sends, on average, in the backend's all-reduce of `tensor`.

    A dense tensor goes by a ring or a tree, which sends `2 * (world_size - 1) / world_size` times its size. A sparse
    tensor is sent whole to every other rank.
    """
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return (world_size - 1) * (tensor.values().nbytes + tensor.indices().nbytes)
    return 2 * (world_size - 1) / world_size * tensor.nbytes


class Peers(Protocol):
    """
    Any object that can all-reduce over a set of ranks: a `Transport`, which wraps one process group, or a wrapper of a
    device mesh that all-reduces along each dimension in turn.
    """

    @property
    def rank(self) -> int: ...

    def all_reduce(self, tensor: Tensor, operation: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Work: ...


class _Then(NamedTuple):
    """
    Stands in for the `torch.distributed.Work` of a collective that needs a last step on this rank, such as an
    addition. `wait` waits for `work`, and then calls `finish`.
    """

    work: Work
    finish: Callable[[], object]

    def wait(self) -> None:
        self.work.wait()
        self.finish()


class Channel:
    """
    Starts all-to-alls, all-gathers and reduce-scatters on one process group, and counts the bytes that this rank
    sends.

    Each of those methods returns at once, with an object to `wait` on. All ranks must make the same calls in the same
    order.

    CPU tensors on gloo travel by point-to-point sends, so each rank's part may have its own size. All other tensors go
    by the backend's collectives, for which all parts must have the same size.

    Args:
        topology: Says which ranks of `group` share a machine.
        count: Called with the bytes that this rank sends within its machine, and to other machines.
        sends_cpu_tensors: Whether the group uses gloo for CPU tensors.

    Attributes:
        buffers: The pool from which to borrow the memory for this channel's messages.
        swaps_started: Counts the exchanges by point-to-point sends, over all channels of the process, because torch
            keeps no record of them. The stall watchdog's thread reads the count to tell one long wait, which may be a
            stall, from many short waits.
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
        """
        Returns whether `tensor` would travel by gloo's point-to-point sends, which is so for a CPU tensor on gloo.
        """
        return self._sends_cpu_tensors and tensor.is_cpu

    def all_to_all(self, received: Tensor, sent: Tensor, sizes: list[int]) -> Work:
        """
        Starts an all-to-all of bytes, and returns an object to `wait` on.

        `sent` is split into consecutive parts, and the part of `sizes[r]` bytes goes to rank `r`. `received` gets the
        part that each rank sends to this rank, in rank order. All ranks must pass the same `sizes`. The sizes must all
        be equal, unless the tensors are CPU tensors on gloo.
        """
        self._count_each(sizes)
        if self.sends_directly(sent):
            return self._swap(received.view(self.size, sizes[self.rank]).unbind(), sent.split(sizes))
        return self.group.alltoall_base(received, sent, [], [], _ALL_TO_ALL_OPTIONS)

    def reduce_scatter(self, received: Tensor, sent: Tensor) -> Work:
        """
        Starts the backend's reduce-scatter, and returns an object to `wait` on.

        `sent` consists of one equal part for each rank. `received` gets the sum over all ranks of this rank's part.
        """
        self.count((self.size - 1) * received.nbytes, self.ring_fraction)
        return reduce_scatter_into(self.group, received, sent)

    def all_gather(self, received: Tensor, sent: Tensor, sizes: list[int]) -> Work:
        """
        Starts an all-gather, and returns an object to `wait` on.

        Each rank `r` contributes its `sent`, which has `sizes[r]` elements. `received` gets all contributions in rank
        order. `sent` may be a view of this rank's part of `received`, which saves a copy. The sizes must all be equal,
        unless the tensors are CPU tensors on gloo.
        """
        if self.sends_directly(sent):
            self._count_each([sent.nbytes] * self.size)
            return self._swap(received.split(sizes), [sent] * self.size)
        self.count((self.size - 1) * sent.nbytes, self.ring_fraction)
        if has_streams(sent.device):
            return all_gather_into(self.group, received, sent)
        return self.group.allgather([list(received.split(sizes))], [sent])

    def gather_vectors(self, own: Tensor) -> tuple[Work, Tensor]:
        """
        Starts to all-gather `own`, a short vector that has the same length on every rank.

        Returns an object to `wait` on, and a matrix with each rank's vector as a row. The matrix is valid only after
        that wait.
        """
        room = aligned(own.nbytes) // own.itemsize
        everyone = own.new_zeros(self.size, room)
        everyone[self.rank, : len(own)] = own
        return self.all_gather(everyone.view(-1), everyone[self.rank], [room] * self.size), everyone[:, : len(own)]

    def connect(self, device: torch.device, uses_all_to_all: bool) -> None:
        """
        Runs a tiny all-gather, and with `uses_all_to_all` an all-to-all too, so that the backend opens its connections
        now.

        NCCL allocates memory for a connection at its first use. In the first backward pass, the GPU may be too full
        for that. All ranks must call this method. It does nothing for CPU tensors on gloo, and adds no bytes to the
        statistics.
        """
        nothing = torch.zeros(self.size * ALIGNMENT, dtype=torch.uint8, device=device)
        if not self.sends_directly(nothing):
            silent, sizes = Channel(self.group, self.topology, _uncounted, False), [ALIGNMENT] * self.size
            silent.all_gather(torch.empty_like(nothing), nothing[:ALIGNMENT], sizes).wait()
            if uses_all_to_all:
                silent.all_to_all(torch.empty_like(nothing), nothing, sizes).wait()

    def count(self, amount: float, fraction_between_nodes: float) -> None:
        """
        Counts `amount` bytes as sent by this rank, of which the fraction `fraction_between_nodes` went to other
        machines.
        """
        self._count(amount * (1 - fraction_between_nodes), amount * fraction_between_nodes)

    def _count_each(self, amounts: list[int]) -> None:
        """Counts `amounts[r]` bytes as sent to each rank `r`. The amount for this rank itself is ignored."""
        remote = sum(compress(amounts, self._is_remote))
        self._count(sum(amounts) - amounts[self.rank] - remote, remote)

    def _swap(self, received: Sequence[Tensor], sent: Sequence[Tensor]) -> Work:
        """
        Starts point-to-point transfers that send `sent[r]` to each rank `r`, and fill `received[r]` from that rank.

        Returns one object whose `wait` waits for all transfers. This rank's own part is copied at once.

        gloo sends only once the receiver has announced that it is ready. In gloo's own collectives, that announcement
        queues behind the receiver's outgoing data, which leaves one direction of the link idle. Starting all receives
        before any send keeps both directions busy.
        """
        Channel.swaps_started += 1
        group, peers = self.group, [(self.rank + offset) % self.size for offset in range(1, self.size)]
        works = Works(group.recv([received[r]], r, _EXCHANGE_TAG) for r in peers[::-1] if received[r].numel())
        works += [group.send([sent[r]], r, _EXCHANGE_TAG) for r in peers if sent[r].numel()]
        if received[self.rank].data_ptr() != sent[self.rank].data_ptr():
            received[self.rank].copy_(sent[self.rank])
        return works


def _uncounted(intra_node: float, inter_node: float) -> None:
    """Does nothing. This is the byte counter for traffic that the statistics leave out."""
    return


class Transport(Channel):
    """
    Starts collectives among all ranks of a process group, and counts the bytes that this rank sends.

    To the all-to-all, all-gather and reduce-scatter of `Channel` it adds `all_reduce` and `broadcast`. `levels` gives
    one `Channel` within this rank's machine and one between the machines.

    Args:
        topology: Says which ranks share a machine. By default, all ranks are taken to share one.
        count: Called with the bytes that this rank sends within its machine, and to other machines.
        device: The device of most tensors that will be sent. The group's backend for this device decides whether the
            transport treats the group as gloo.
        private_if_gloo: Whether to open separate process groups if the backend is gloo. A worker thread needs those,
            because its collectives would race with DDP's on a shared group. With this flag, all ranks must construct
            the transport together.

    Attributes:
        is_private: Whether the transport has opened such separate groups.
        all_reduce_fraction: The estimated fraction of an all-reduce's bytes that go to other machines.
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
        self._open_another = partial(Transport, group, topology, count, device, True) if self.is_private else None
        self._for_peaks: Transport | None = None

    def open_group_for_peaks(self) -> None:
        """
        Opens a second gloo group, which `agree_on_largest` uses from then on. Every rank must call this method.

        On one connection, a short message waits behind all gradients that were sent before it. The link would then be
        idle from the moment that the ranks have agreed on a bucket's scales until that bucket has been scaled and
        sent. The method does nothing unless this transport has gloo groups of its own (`is_private`).
        """
        if self._open_another is not None and self._for_peaks is None:
            self._for_peaks = self._open_another()

    @cached_property
    def levels(self) -> tuple[Channel, Channel]:
        """
        Two objects that start collectives, for averaging in two levels. The first covers the ranks on this rank's
        machine. The second covers the ranks that have this rank's local rank, one on each machine.

        The first access may open process groups, so all ranks must make it together.
        """
        node, rail = self._private_subgroups or shared_subgroups(self.group, self.topology, self.device)
        channel = partial(Channel, count=self._count, sends_cpu_tensors=self._sends_cpu_tensors)
        return channel(node, Topology((0,) * node.size())), channel(rail, Topology(tuple(range(rail.size()))))

    def all_reduce(self, tensor: Tensor, operation: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Work:
        """
        Starts to all-reduce `tensor` in place, by default to its sum, and returns an object to `wait` on. Every rank
        must call this method.

        The result is valid only after `wait` has been called on that object. Call `wait` exactly once, because in a
        group of two ranks `wait` itself may do the addition.
        """
        self.count(all_reduce_bytes(tensor, self.size), self.all_reduce_fraction)
        if self.size == 2 and operation in _COMBINE and self._swaps_faster(tensor):
            # Both ranks pass the operands in rank order, because the order decides the bits of a NaN in the result.
            both = [tensor if rank == self.rank else torch.empty_like(tensor) for rank in range(2)]
            return _Then(self._swap(both, [tensor] * 2), partial(_COMBINE[operation], *both, out=tensor))
        numbers = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return self.group.allreduce([numbers], _all_reduce_options(operation))

    def _swaps_faster(self, tensor: Tensor) -> bool:
        """
        Returns whether two ranks can all-reduce `tensor` faster by sending it whole to each other than with gloo's
        all-reduce.

        That is so for a dense, non-empty CPU tensor on gloo that has at most 1 MiB or holds 16-bit floats.
        """
        if not self.sends_directly(tensor) or tensor.is_sparse or not tensor.numel():
            return False
        # gloo adds 16-bit floats one at a time, which takes ten times as long as torch's vectorised addition.
        return tensor.nbytes <= _SWAP_BYTES or tensor.dtype in (torch.float16, torch.bfloat16)

    def agree_on_largest(self, values: Tensor) -> Work:
        """
        Starts to replace the short vector `values`, in place, with its elementwise maximum over the ranks. Returns an
        object to `wait` on. Every rank must call this method.

        The result equals that of an all-reduce with `MAX`, but arrives sooner on gloo.
        """
        if self._for_peaks is not None:
            return self._for_peaks.agree_on_largest(values)
        if self.size == 2 or not self.sends_directly(values):
            return self.all_reduce(values, dist.ReduceOp.MAX)
        # gloo's all-reduce passes the values around a ring twice. Gathering them takes one trip.
        work, everyone = self.gather_vectors(values)
        return _Then(work, partial(torch.amax, everyone, 0, out=values))

    def broadcast(self, tensor: Tensor, source: int) -> Work:
        """
        Starts to overwrite `tensor` on every rank with that of the group's rank `source`. Returns an object to `wait`
        on.
        """
        self._count_each([tensor.nbytes if source == self.rank else 0] * self.size)
        return self.group.broadcast(tensor, source)

    def free_buffers(self) -> None:
        """
        Frees the GPU buffers that this object keeps for reuse in later collectives. Buffers that are in use are not
        freed.
        """
        # `levels` is read from the instance's cache, because accessing the property could open process groups.
        for channel in (self, *vars(self).get("levels", ())):
            channel.buffers.clear()

    def hang_up(self) -> None:
        """
        Closes the connections of the gloo process groups that this object has opened for itself, so that pending
        operations fail here and on the other ranks.

        Does nothing if this object uses the process group that was passed to its constructor.
        """
        if self.is_private:
            for group in (self.group, *self._private_subgroups):
                hang_up(group)
        if self._for_peaks is not None:
            self._for_peaks.hang_up()
