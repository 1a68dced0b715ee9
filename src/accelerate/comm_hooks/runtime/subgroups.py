"""Opens process groups of some ranks of another, such as those of a rank's node and of its rail."""

from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .gloo import shared_name, wait_for_all
from .lifetime import at_exit, let_gloo_finish_at_exit
from .topology import Topology
from .torch_internals import open_group_like


class Subgroups(NamedTuple):
    """The ranks of this rank's node, and those with its local index on each node."""

    node: dist.ProcessGroup
    rail: dist.ProcessGroup


# A communicator takes a GPU's memory, so all who call from the training thread share them.
_shared: WeakKeyDictionary[dist.ProcessGroup, dict[Topology, Subgroups]] = WeakKeyDictionary()


def open_subgroups(parent: dist.ProcessGroup, topology: Topology, device: torch.device) -> Subgroups:
    """All ranks of `parent` must call it. Unlike with `new_group`, no other rank takes part."""
    let_gloo_finish_at_exit()
    name, rank = shared_name(parent, device), parent.rank()
    node = topology.nodes[topology.node_of[rank]]
    groups = [
        open_group_like(parent, members, f"{name}/{kind}{members[0]}", device)
        for kind, members in (("node", node), ("rail", topology.rails[node.index(rank)]))
    ]
    wait_for_all(parent, device)
    return Subgroups(*groups)


def _abort_at_exit(groups: Iterable[dist.ProcessGroup], device: torch.device) -> None:
    """`destroy_process_group` does not know them. `shutdown` could wait for a rank that has failed."""
    for group in groups if device.type != "cpu" else ():
        at_exit(group.abort, priority=-2)


def open_subgroup(parent: dist.ProcessGroup, members: list[int], device: torch.device) -> dist.ProcessGroup:
    """The group of `members`. All ranks of `parent` must call it, each with the part of them that it belongs to."""
    let_gloo_finish_at_exit()
    group = open_group_like(parent, members, f"{shared_name(parent, device)}/part{members[0]}", device)
    wait_for_all(parent, device)
    _abort_at_exit([group], device)
    return group


def shared_subgroups(parent: dist.ProcessGroup, topology: Topology, device: torch.device) -> Subgroups:
    """As `open_subgroups`, but only the first call opens them."""
    if topology not in (opened := _shared.setdefault(parent, {})):
        opened[topology] = open_subgroups(parent, topology, device)
        _abort_at_exit(opened[topology], device)
    return opened[topology]


def all_shared_subgroups() -> list[dist.ProcessGroup]:
    return [group for opened in list(_shared.values()) for pair in opened.values() for group in pair]
