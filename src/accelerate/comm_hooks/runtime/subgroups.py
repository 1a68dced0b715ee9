"""Opens process groups of some ranks of another, such as those of a rank's node and of its rail."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .exit_status import is_failing, last_error
from .gloo import shared_name, wait_for_all
from .lifetime import at_exit, let_gloo_finish_at_exit
from .topology import Topology
from .torch_internals import abort_with_all_groups, open_group_like


class Subgroups(NamedTuple):
    """The ranks of this rank's node, and those with its local index on each node."""

    node: dist.ProcessGroup
    rail: dist.ProcessGroup


# A communicator takes a GPU's memory, so all who call from the training thread share them.
_shared: WeakKeyDictionary[dist.ProcessGroup, dict[Topology, Subgroups]] = WeakKeyDictionary()
_by_members: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, ...], dist.ProcessGroup]] = WeakKeyDictionary()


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


def open_subgroup(parent: dist.ProcessGroup, members: list[int], device: torch.device) -> dist.ProcessGroup:
    """
    Returns the process group of `members`, which are ranks of `parent`. All ranks of `parent` must call it, each with
    the members of its own group.

    Only the first call for the same members opens a group, so preparing a model again opens nothing. Since callers
    share the group, they must start its collectives in the same order on every rank, as on the default group.
    """
    let_gloo_finish_at_exit()
    # Both collectives on `parent` run even if this rank has its group already, since other ranks may lack theirs.
    name, opened = shared_name(parent, device), _by_members.setdefault(parent, {})
    if (key := tuple(members)) not in opened:
        opened[key] = open_group_like(parent, members, f"{name}/part{members[0]}", device)
        _close_at_exit([opened[key]], device)
    wait_for_all(parent, device)
    return opened[key]


def shared_subgroups(parent: dist.ProcessGroup, topology: Topology, device: torch.device) -> Subgroups:
    """As `open_subgroups`, but only the first call opens them."""
    if topology not in (opened := _shared.setdefault(parent, {})):
        opened[topology] = open_subgroups(parent, topology, device)
        _close_at_exit(opened[topology], device)
    return opened[topology]


def all_shared_subgroups() -> list[dist.ProcessGroup]:
    """The groups that `shared_subgroups` and `open_subgroup` have opened."""
    pairs = [group for opened in list(_shared.values()) for pair in opened.values() for group in pair]
    return pairs + [group for opened in list(_by_members.values()) for group in opened.values()]


def _close_at_exit(groups: Iterable[dist.ProcessGroup], device: torch.device) -> None:
    """Has `close_groups` called at exit. gloo needs no closing, and torch 2.6 leaves that to the destructor."""
    if device.type != "cpu" and hasattr(dist.ProcessGroup, "abort"):
        _groups_to_close().extend(groups)


@cache
def _groups_to_close() -> list[dist.ProcessGroup]:
    """Registers one exit handler for all groups, and returns the list that the handler will close."""
    groups: list[dist.ProcessGroup] = []
    earlier_error = last_error()
    at_exit(lambda: close_groups(groups, is_failing(earlier_error)), priority=-2)
    return groups


def close_groups(groups: Sequence[dist.ProcessGroup], has_failed: bool) -> None:
    """
    Closes groups that `destroy_process_group` does not know, when the process ends.

    After a success, each group first finishes the collectives that are still queued on the GPU, because a slower rank
    needs this rank's part of them. After an error or Ctrl-C those collectives may never finish, so the groups are
    aborted instead.
    """
    if has_failed and dist.is_initialized():
        return abort_with_all_groups(groups)
    for group in groups:
        if has_failed:
            group.abort()
        else:
            group.shutdown()
