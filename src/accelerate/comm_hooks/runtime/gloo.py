"""Opens and breaks off the private gloo groups that worker threads communicate on."""

import os
from contextlib import suppress
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from .lifetime import let_gloo_finish_at_exit
from .torch_internals import all_groups, group_backend, group_store, group_timeout


# A tag that nothing is ever sent under.
SILENT_TAG = 2**30


def is_gloo(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether gloo is what `group` uses for tensors on `device`."""
    return f"{device.type}:gloo" in dist.get_backend_config(group).split(",")


def shared_name(group: dist.ProcessGroup, device: torch.device) -> str:
    """A name that the ranks agree on, and that no earlier group or restart has left in the store."""
    token = torch.tensor(list(os.urandom(8)), dtype=torch.uint8, device=device)
    group.broadcast(token, 0).wait()
    return f"comm_hooks/{bytes(token.tolist()).hex()}"


def open_gloo(group: dist.ProcessGroup, device: torch.device, name: str) -> dist.ProcessGroup:
    """
    A gloo group of the same ranks and timeout. Unlike one from `new_group`, it needs no outside rank to take part,
    outlives `destroy_process_group`, and closes when it is dropped.
    """
    let_gloo_finish_at_exit(has_private_group=True)
    store = dist.PrefixStore(name, group_store(group))
    gloo = dist.ProcessGroupGloo(store, group.rank(), group.size(), group_timeout(group, device))
    # A rank that dropped it at once would break the connections that a slower one is still making.
    group.allreduce([token := torch.zeros(1, device=device)]).wait()
    token.item()
    # It has the methods of a process group that we call.
    return cast(dist.ProcessGroup, gloo)


def private_if_gloo(group: dist.ProcessGroup, device: torch.device) -> dist.ProcessGroup:
    """`group`, or on gloo a private copy for a worker thread, whose collectives would race with DDP's own."""
    return open_gloo(group, device, shared_name(group, device)) if is_gloo(group, device) else group


def hang_up(gloo: dist.ProcessGroup) -> None:
    """Fails every pending operation, here and on the peers. gloo has no abort, but does this when a wait times out."""
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        with suppress(RuntimeError):
            gloo.recv([torch.empty(1, device="cpu")], peer, SILENT_TAG).wait(timedelta(milliseconds=1))


def hang_up_public_groups() -> None:
    """As `hang_up`, for the default group and the script's own, as far as they are gloo's."""
    cpu = torch.device("cpu")
    for group in all_groups():
        if is_gloo(group, cpu):
            hang_up(group_backend(group, cpu))
