"""Describes the ranks of an FSDP2 model: those that the model is sharded over and, under HSDP, its replicas."""

from functools import cached_property

import numpy
import torch
import torch.distributed as dist
from torch import Tensor

from ...runtime.executor import Work
from ...runtime.topology import Topology
from ...runtime.transport import ByteCounter, Transport


class Mesh:
    """
    The ranks that train one FSDP2 model, seen as a grid with one row for each replica.

    All of those ranks must construct the mesh together.

    Args:
        groups: The process group that the model is sharded over, the group of its replicas, or both in that order.
        count: A function that adds the bytes sent to the statistics.

    Attributes:
        topology: Says which machine each rank of the mesh is on.
        rank: This rank's index in the mesh, counted row by row.
    """

    def __init__(self, groups: list[dist.ProcessGroup], device: torch.device, count: ByteCounter) -> None:
        self._groups, self._device, self._count = groups, device, count
        self._transports: dict[dist.ProcessGroup, Transport] = {}
        self._dimensions = [self.transport(group) for group in groups]
        self.topology = Topology.discover(groups[0], device, *groups[1:])
        self.rank = groups[0].rank() + sum(groups[0].size() * group.rank() for group in groups[1:])

    def transport(self, group: dist.ProcessGroup) -> Transport:
        """
        Returns the cached `Transport` of `group`, an object that runs collectives among the group's ranks and counts
        their bytes. The first call for a group creates the object, and all of the group's ranks must make that call.
        """
        if group not in self._transports:
            topology = Topology.discover(group, self._device)
            self._transports[group] = Transport(group, topology, self._count, self._device)
        return self._transports[group]

    @cached_property
    def is_intra_node(self) -> tuple[bool, bool]:
        """
        Two flags for HSDP: whether each group of ranks that shards one replica lies inside one machine, and whether
        each group of ranks that hold the same shard in different replicas does.

        Both are false unless the model is both sharded and replicated, and its ranks span several machines.
        """
        if len(self._groups) == 1 or len(self.topology.nodes) == 1:
            return False, False
        nodes = numpy.reshape(self.topology.node_of, (-1, self._groups[0].size()))
        return bool((nodes == nodes[:, :1]).all()), bool((nodes == nodes[:1]).all())

    def all_reduce(self, tensor: Tensor, operation: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Work:
        """
        All-reduces `tensor` in place over all ranks of the FSDP2 model, and returns a `Work` that the caller must wait
        for. Under HSDP it first all-reduces among the ranks that shard one replica, which blocks, and then starts the
        all-reduce between replicas.
        """
        for transport in self._dimensions[:-1]:
            transport.all_reduce(tensor, operation).wait()
        return self._dimensions[-1].all_reduce(tensor, operation)
