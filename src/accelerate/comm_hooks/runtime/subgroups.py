"""
Opens process groups that hold some of the ranks of another group, such as the ranks of one machine.

`dist.new_group` needs every rank of the default group to take part. These functions need only the ranks of the parent
group.
"""

import time
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .exit_status import is_failing, last_error
from .gloo import shared_name, wait_for_all
from .lifetime import at_exit, let_gloo_finish_at_exit
from .recorder_internals import has_unfinished_collective
from .topology import Topology
from .torch_internals import abort_with_all_groups, open_group_like


_FINISH_SECONDS = 60


class Subgroups(NamedTuple):
    """
    The two process groups that one rank uses to average first within its machine, and then between the machines.

    Args:
        node: The ranks on this rank's machine.
        rail: The ranks that have the same local rank as this rank, one on each machine.
    """

    node: dist.ProcessGroup
    rail: dist.ProcessGroup


# The groups opened so far, by parent group. Each communicator takes GPU memory, so all callers on the training thread
# share them.
_shared: WeakKeyDictionary[dist.ProcessGroup, dict[Topology, Subgroups]] = WeakKeyDictionary()
_by_members: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, ...], dist.ProcessGroup]] = WeakKeyDictionary()


def open_subgroups(parent: dist.ProcessGroup, topology: Topology, device: torch.device) -> Subgroups:
    """
    Opens and returns two new process groups: the ranks of `parent` on this rank's machine, and those that have this
    rank's local rank, one on each machine. `topology` says which ranks share a machine, and all machines must have
    equally many.

    All ranks of `parent` must call this function, and it blocks. Unlike with `dist.new_group`, ranks outside `parent`
    take no part.
    """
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
    Returns a process group of `members`, which are ranks of `parent` and include this rank.

    All ranks of `parent` must call this function, each with the members of its own group, and it blocks.

    Only the first call for the same members opens a group, so preparing a model again opens nothing. All callers then
    share that group, so they must start its collectives in the same order on every rank, as on the default group.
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
    """
    Returns two process groups: the ranks of `parent` on this rank's machine, and those that have this rank's local
    rank, one on each machine. `topology` says which ranks share a machine.

    The first call for a `parent` and `topology` opens the groups, and all ranks of `parent` must make that call
    together. Later calls return the same groups, so use them only on the thread that runs the training loop, or their
    collectives could start in different orders on different ranks.
    """
    if topology not in (opened := _shared.setdefault(parent, {})):
        opened[topology] = open_subgroups(parent, topology, device)
        _close_at_exit(opened[topology], device)
    return opened[topology]


def all_shared_subgroups() -> list[dist.ProcessGroup]:
    """
    Returns the process groups, such as one for the ranks of this machine, that `shared_subgroups` and `open_subgroup`
    have opened and cached in this process. These groups are not in torch's registry of process groups.
    """
    pairs = [group for opened in list(_shared.values()) for pair in opened.values() for group in pair]
    return pairs + [group for opened in list(_by_members.values()) for group in opened.values()]


def _close_at_exit(groups: Iterable[dist.ProcessGroup], device: torch.device) -> None:
    """
    Registers `groups` to be shut down, or aborted after an error, when the process exits.

    Does nothing if `device`, on which the groups communicate, is the CPU, because gloo needs no closing. Also does
    nothing on torch 2.6, which has no `abort` and closes a group in its destructor.
    """
    if device.type != "cpu" and hasattr(dist.ProcessGroup, "abort"):
        _groups_to_close().extend(groups)


@cache
def _groups_to_close() -> list[dist.ProcessGroup]:
    """
    Returns the process's one list of process groups to close at exit, to which callers add their groups. The first
    call registers the exit handler that closes them.
    """
    groups: list[dist.ProcessGroup] = []
    earlier_error = last_error()
    at_exit(lambda: close_groups(groups, is_failing(earlier_error) or _is_stuck()), priority=-2)
    return groups


def _is_stuck() -> bool:
    """
    Waits up to a minute for this rank's collectives to finish, and returns whether any is still unfinished.

    It is called at exit. A rank that has called `sys.exit(1)` looks as if it had succeeded, and must not wait for
    another rank that hangs.
    """
    deadline = time.monotonic() + _FINISH_SECONDS
    while (is_unfinished := has_unfinished_collective(thorough=True)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return is_unfinished


def close_groups(groups: Sequence[dist.ProcessGroup], has_failed: bool) -> None:
    """
    Closes `groups`, which `destroy_process_group` does not know, when the process ends.

    Normally each group first finishes the collectives that are still queued on the GPU, because a slower rank needs
    this rank's part of them. `has_failed` says that an error or Ctrl-C is ending the process, or that a collective is
    stuck. Those collectives may then never finish, so the groups are aborted instead, together with all process groups
    that torch itself still has.
    """
    if has_failed and dist.is_initialized():
        return abort_with_all_groups(groups)
    for group in groups:
        if has_failed:
            group.abort()
        else:
            group.shutdown()
