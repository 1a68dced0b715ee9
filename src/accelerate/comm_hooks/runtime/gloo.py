"""
Opens and aborts gloo process groups that this package uses alone, and has other helpers for gloo.

A background thread needs a group of its own. On a shared group, the order of its collectives and those of the training
thread would differ between ranks.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from .lifetime import let_gloo_finish_at_exit
from .torch_internals import backends_of, group_store, group_timeout


# No message is ever sent with this tag, so a receive with this tag can only time out or fail.
SILENT_TAG = 2**30
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def is_gloo(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Returns whether `group` uses gloo for tensors on `device`."""
    # `open_gloo` returns a bare gloo backend, which is no instance of `ProcessGroup`.
    if not isinstance(group, dist.ProcessGroup):
        return True
    return f"{device.type}:gloo" in dist.get_backend_config(group).split(",")


def gloo_interface() -> str | None:
    """
    Returns the network interface that `GLOO_SOCKET_IFNAME` names, or `None` if the variable is unset or names
    loopback.
    """
    name = os.environ.get(INTERFACE_VARIABLE, "")
    return None if name in ("", "lo", "lo0") else name


def describe_interface(group: dist.ProcessGroup, device: torch.device) -> str:
    """
    Returns a sentence that names the network interface in `GLOO_SOCKET_IFNAME`, for the line printed when a hook is
    installed. Returns an empty string if that variable is unset or names loopback.

    If `group` does not use gloo for `device`, the sentence adds that the GPUs' backend chooses its own interface.
    """
    if (name := gloo_interface()) is None:
        return ""
    if is_gloo(group, device):
        return f"The ranks connect through the network interface {name}."
    return f"gloo connects through the network interface {name}, and the GPUs' backend chooses its own."


def shared_name(group: dist.ProcessGroup, device: torch.device) -> str:
    """
    Returns a new random name that is the same on all ranks of `group`, to use as a prefix for keys in
    torch.distributed's key-value store.

    The name is random so that it cannot clash with keys that an earlier group or an earlier start of the training run
    has left there. Every rank must call this function, and it blocks.
    """
    token = torch.tensor(list(os.urandom(8)), dtype=torch.uint8, device=device)
    group.broadcast(token, 0).wait()
    return f"comm_hooks/{bytes(token.tolist()).hex()}"


def wait_for_all(group: dist.ProcessGroup, device: torch.device) -> None:
    """
    Blocks the host until every rank of `group` has called this function.

    Call it after opening a new process group. A fast rank that dropped the new group at once would break the
    connections that a slower rank is still making.
    """
    group.allreduce([token := torch.zeros(1, device=device)]).wait()
    token.item()


def open_gloo(group: dist.ProcessGroup, device: torch.device, name: str) -> dist.ProcessGroup:
    """
    Opens a new gloo group with the same ranks and timeout as `group`. Every rank of `group` must call this function.

    Unlike with `dist.new_group`, ranks outside `group` take no part. torch does not track the new group: it outlives
    `destroy_process_group`, and closes when its last reference is dropped.

    Args:
        device: A device on which `group` can communicate.
        name: A prefix for the new group's keys in torch.distributed's key-value store. It must be new, and the same on
            all ranks.
    """
    let_gloo_finish_at_exit(has_private_group=True)
    store = dist.PrefixStore(name, group_store(group))
    gloo = dist.ProcessGroupGloo(store, group.rank(), group.size(), group_timeout(group, device))
    wait_for_all(group, device)
    # A bare backend has all the methods of a process group that this package calls.
    return cast(dist.ProcessGroup, gloo)


def hang_up(gloo: dist.ProcessGroup) -> None:
    """
    Closes the connections of the gloo group `gloo`, which makes its pending operations fail on this rank and on the
    others.

    gloo has no abort, but it closes its connections when a wait times out. So this function waits one millisecond for
    a message that never comes.
    """
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        with suppress(RuntimeError):
            gloo.recv([torch.empty(1, device="cpu")], peer, SILENT_TAG).wait(timedelta(milliseconds=1))


def hang_up_where_gloo(groups: Iterable[dist.ProcessGroup]) -> None:
    """
    Closes the connections of the gloo backend of each of `groups`, so that ranks which wait for this rank fail.

    Other backends, such as NCCL, are left alone.
    """
    for backend in (each for group in groups for device, each in backends_of(group).items() if device.type == "cpu"):
        if isinstance(backend, dist.ProcessGroupGloo):
            hang_up(backend)
