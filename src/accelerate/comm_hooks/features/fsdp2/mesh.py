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
        """Returns the `Transport` of `group`. The first call for a group is a collective of all that group's ranks."""
        if group not in self._transports:
            topology = Topology.discover(group, self._device)
            self._transports[group] = Transport(group, topology, self._count, self._device)
        return self._transports[group]

    @cached_property
    def is_intra_node(self) -> tuple[bool, bool]:
        """
        Two flags: whether traffic between shards stays inside a machine, and whether traffic between replicas does.

        Both are false unless the mesh has two dimensions and spans several machines.
        """
        if len(self._groups) == 1 or len(self.topology.nodes) == 1:
            return False, False
        nodes = numpy.reshape(self.topology.node_of, (-1, self._groups[0].size()))
        return bool((nodes == nodes[:, :1]).all()), bool((nodes == nodes[:1]).all())

    def all_reduce(self, tensor: Tensor, operation: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Work:
        """
        All-reduces `tensor` over the whole mesh, one dimension after the other, and returns the last one's `Work`.
        """
        for transport in self._dimensions[:-1]:
            transport.all_reduce(tensor, operation).wait()
        return self._dimensions[-1].all_reduce(tensor, operation)
