"""Opens and breaks off the private gloo groups that worker threads communicate on."""

import os
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from .lifetime import let_gloo_finish_at_exit
from .torch_internals import backends_of, group_store, group_timeout


# A tag that nothing is ever sent under.
SILENT_TAG = 2**30
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def is_gloo(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether gloo is what `group` uses for tensors on `device`. One from `open_gloo` is a bare backend."""
    return not isinstance(group, dist.ProcessGroup) or f"{device.type}:gloo" in dist.get_backend_config(group).split(
        ","
    )


def gloo_interface() -> str | None:
    """The network interface that gloo has been given, unless that is loopback, which joins no machines."""
    name = os.environ.get(INTERFACE_VARIABLE, "")
    return None if name in ("", "lo", "lo0") else name


def describe_interface(group: dist.ProcessGroup, device: torch.device) -> str:
    """A sentence for the start-up line, or no text if there is no interface to name."""
    if (name := gloo_interface()) is None:
        return ""
    if is_gloo(group, device):
        return f"The ranks connect through the network interface {name}."
    return f"gloo connects through the network interface {name}, and the GPUs' backend chooses its own."


def shared_name(group: dist.ProcessGroup, device: torch.device) -> str:
    """A name that the ranks agree on, and that no earlier group or restart has left in the store."""
    token = torch.tensor(list(os.urandom(8)), dtype=torch.uint8, device=device)
    group.broadcast(token, 0).wait()
    return f"comm_hooks/{bytes(token.tolist()).hex()}"


def wait_for_all(group: dist.ProcessGroup, device: torch.device) -> None:
    """Ends the opening of a group. A rank that dropped it at once would break a slower one's connections."""
    group.allreduce([token := torch.zeros(1, device=device)]).wait()
    token.item()


def open_gloo(group: dist.ProcessGroup, device: torch.device, name: str) -> dist.ProcessGroup:
    """
    A gloo group of the same ranks and timeout. Unlike one from `new_group`, it needs no outside rank to take part,
    outlives `destroy_process_group`, and closes when it is dropped.
    """
    let_gloo_finish_at_exit(has_private_group=True)
    store = dist.PrefixStore(name, group_store(group))
    gloo = dist.ProcessGroupGloo(store, group.rank(), group.size(), group_timeout(group, device))
    wait_for_all(group, device)
    # It has the methods of a process group that we call.
    return cast(dist.ProcessGroup, gloo)


def hang_up(gloo: dist.ProcessGroup) -> None:
    """Fails every pending operation, here and on the peers. gloo has no abort, but does this when a wait times out."""
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        with suppress(RuntimeError):
            gloo.recv([torch.empty(1, device="cpu")], peer, SILENT_TAG).wait(timedelta(milliseconds=1))


def hang_up_where_gloo(groups: Iterable[dist.ProcessGroup]) -> None:
    """As `hang_up`, for groups of any backend."""
    for backend in (each for group in groups for device, each in backends_of(group).items() if device.type == "cpu"):
        if isinstance(backend, dist.ProcessGroupGloo):
            hang_up(backend)
