"""Finds out which ranks share a machine. The code also calls a machine a node."""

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
    """
    Returns a text that is the same for all ranks on this machine, and differs between machines.

    The text comes from the variable `ACCELERATE_DDP_NODE` if that is set, or else from torchrun's `GROUP_RANK`.
    Without either, it is the host name and the kernel's boot id, since containers on different machines may have the
    same host name.
    """
    for variable in (NODE_VARIABLE, "GROUP_RANK"):
        if value := os.environ.get(variable, "").strip():
            return f"{variable}={value}"
    return f"{socket.gethostname()} {_BOOT_ID.read_text() if os.access(_BOOT_ID, os.R_OK) else ''}"


def node_digest() -> bytes:
    """
    Returns a 16-byte hash of this machine's identity (see `node_name`). The hash is the same on all ranks of one
    machine, and differs between machines.
    """
    return hashlib.blake2b(os.fsencode(node_name()), digest_size=16).digest()


def _counted(count: int, noun: str) -> str:
    """Returns a text such as "1 rank" or "4 ranks"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


@dataclass(frozen=True)
class Topology:
    """
    Says which ranks of one process group share a node (a machine).

    Args:
        node_of: The index of each rank's node, such as `(0, 0, 1, 1)` for two machines of two ranks. Nodes are
            numbered in the order of their first ranks.
    """

    node_of: tuple[int, ...]

    @classmethod
    def discover(
        cls, group: dist.ProcessGroup, device: torch.device, across: "dist.ProcessGroup | None" = None
    ) -> "Topology":
        """
        Returns which ranks of `group` share a machine, by all-gathering an id of each rank's machine.

        All ranks of `group` must call this method, and it blocks. No other rank takes part, unless `across` is given.

        Args:
            across: For a two-dimensional device mesh in which `group` is this rank's row, the group of this rank's
                column. All ranks of the mesh must then call, and the result covers the whole mesh, row by row.
        """
        digest = node_digest()
        names = torch.tensor(list(digest), dtype=torch.uint8, device=device)
        groups = [group] if across is None else [group, across]
        for each in groups:
            sent, names = names, names.new_empty(each.size(), *names.shape)
            each.allgather([list(names)], [sent]).wait()
        return cls.of(map(bytes, names.view(-1, len(digest)).tolist()))

    @classmethod
    def of(cls, digests: Iterable[bytes]) -> "Topology":
        """
        Returns a `Topology`, which says which ranks share a machine. `digests` has a hash of each rank's machine
        identity, in rank order, and ranks with equal hashes share a machine.
        """
        numbers: dict[bytes, int] = {}
        return cls(tuple(numbers.setdefault(digest, len(numbers)) for digest in digests))

    @cached_property
    def nodes(self) -> list[list[int]]:
        """
        The ranks of each node, such as `[[0, 1], [2, 3]]`. A rank's position in its node's list is its local rank.
        """
        nodes: list[list[int]] = [[] for _ in set(self.node_of)]
        for rank, node in enumerate(self.node_of):
            nodes[node].append(rank)
        return nodes

    @cached_property
    def rails(self) -> list[list[int]]:
        """
        For each local rank, the ranks that have that local rank, one on each node (machine). Such a list is called a
        rail.

        The nodes `[[0, 1], [2, 3]]` have the rails `[[0, 2], [1, 3]]`. All nodes must have the same number of ranks.
        """
        return [list(rail) for rail in zip(*self.nodes, strict=True)]

    @property
    def is_even(self) -> bool:
        """Whether all nodes have the same number of ranks."""
        return len({len(ranks) for ranks in self.nodes}) == 1

    @property
    def is_hierarchical(self) -> bool:
        """
        Whether the ranks can average first within each machine and then between the machines. That needs several
        machines that all have the same number of ranks, above 1.
        """
        return self.is_even and 1 < len(self.nodes) < len(self.node_of)

    def ring_fraction(self, rank: int) -> float:
        """
        Returns the fraction of a machine's sent bytes that go to other machines in a ring collective, for the machine
        that `rank` is on.

        In a ring, each rank sends to the next rank. So a machine with 4 consecutive ranks gives 1/4, or 0 if it is the
        only machine.
        """
        node, size = self.node_of[rank], len(self.node_of)
        return sum(self.node_of[(own + 1) % size] != node for own in self.nodes[node]) / len(self.nodes[node])

    def all_reduce_fraction(self, rank: int, is_gloo: bool) -> float:
        """
        Returns the estimated fraction of a rank's bytes that go to another node in the backend's own all-reduce.

        gloo's all-reduce is a ring. NCCL's may be a tree, which enters each node only once and so sends less between
        nodes. Backends other than gloo are counted as such a tree, so that the statistics never overstate what a hook
        saves.
        """
        return self.ring_fraction(rank) if is_gloo else (len(self.nodes) - 1) / max(len(self.node_of) - 1, 1)

    def __str__(self) -> str:
        sizes = Counter(len(ranks) for ranks in self.nodes)
        kinds = (f"{_counted(count, 'machine')} of {_counted(size, 'rank')}" for size, count in sizes.items())
        return " and ".join(kinds)
