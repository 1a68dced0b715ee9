"""Finds out which ranks share a machine."""

import hashlib
import os
import socket
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import torch.distributed as dist


NODE_VARIABLE = "ACCELERATE_DDP_NODE"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def node_name() -> str:
    """Names this process's machine. Containers on different machines may share a host name, but not a boot id."""
    for variable in (NODE_VARIABLE, "GROUP_RANK"):
        if value := os.environ.get(variable, "").strip():
            return f"{variable}={value}"
    return f"{socket.gethostname()} {_BOOT_ID.read_text() if os.access(_BOOT_ID, os.R_OK) else ''}"


def node_digest() -> bytes:
    """Sixteen bytes that are the same on all ranks of one machine, and differ between machines."""
    return hashlib.blake2b(os.fsencode(node_name()), digest_size=16).digest()


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


@dataclass(frozen=True)
class Topology:
    """
    The machines, or nodes, of one process group.

    Args:
        node_of: Each rank's node. Nodes are numbered in the order of their first ranks.
    """

    node_of: tuple[int, ...]

    @classmethod
    def discover(
        cls, group: dist.ProcessGroup, device: torch.device, across: "dist.ProcessGroup | None" = None
    ) -> "Topology":
        """
        Asks the ranks of `group`, which must all call it. No other rank takes part.

        Args:
            across: If `group` is a row of a mesh, this rank's column. The result then has all rows, one by one.
        """
        digest = node_digest()
        names = torch.tensor(list(digest), dtype=torch.uint8, device=device)
        for each in (group,) if across is None else (group, across):
            sent, names = names, names.new_empty(each.size(), *names.shape)
            each.allgather([list(names)], [sent]).wait()
        return cls.of(map(bytes, names.view(-1, len(digest)).tolist()))

    @classmethod
    def of(cls, digests: Iterable[bytes]) -> "Topology":
        """Makes the topology from each rank's `node_digest`."""
        numbers: dict[bytes, int] = {}
        return cls(tuple(numbers.setdefault(digest, len(numbers)) for digest in digests))

    @cached_property
    def nodes(self) -> list[list[int]]:
        """The ranks of each node. A rank's place in that list is its local index."""
        nodes: list[list[int]] = [[] for _ in set(self.node_of)]
        for rank, node in enumerate(self.node_of):
            nodes[node].append(rank)
        return nodes

    @cached_property
    def rails(self) -> list[list[int]]:
        """For each local index, the rank that has it on each node. The nodes must be of equal size."""
        return [list(rail) for rail in zip(*self.nodes, strict=True)]

    @property
    def is_even(self) -> bool:
        return len({len(ranks) for ranks in self.nodes}) == 1

    @property
    def is_hierarchical(self) -> bool:
        """Whether there are several nodes, all with the same number of ranks, and more than one."""
        return self.is_even and 1 < len(self.nodes) < len(self.node_of)

    def ring_fraction(self, rank: int) -> float:
        """The inter-node fraction of the bytes that `rank`'s node sends in a ring all-reduce, in rank order."""
        node, size = self.node_of[rank], len(self.node_of)
        return sum(self.node_of[(own + 1) % size] != node for own in self.nodes[node]) / len(self.nodes[node])

    def all_reduce_fraction(self, rank: int, is_gloo: bool) -> float:
        """
        The same for the backend's all-reduce. gloo's is a ring. NCCL's may be a tree, which enters each node once and
        so sends less between them. Counting that never overstates what a hook saves.
        """
        return self.ring_fraction(rank) if is_gloo else (len(self.nodes) - 1) / max(len(self.node_of) - 1, 1)

    def __str__(self) -> str:
        sizes = Counter(len(ranks) for ranks in self.nodes)
        kinds = (f"{_counted(count, 'machine')} of {_counted(size, 'rank')}" for size, count in sizes.items())
        return " and ".join(kinds)
