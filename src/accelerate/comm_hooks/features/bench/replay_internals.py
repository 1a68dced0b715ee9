"""The private parts of autograd and DDP that replaying a step relies on."""

from operator import attrgetter

import torch
from torch.nn.parallel import DistributedDataParallel

from ...runtime.torch_internals import check_torch, ddp_argument_names


def check_torch_for_replay() -> None:
    """Raises if this torch lacks a private name that this file or the core needs."""
    read = attrgetter("autograd._get_sequence_nr", "nn.parallel.DistributedDataParallel._remove_autograd_hooks")
    check_torch(lambda: (read(torch), attrgetter("_sequence_nr")(torch.autograd.function.BackwardCFunction)))


def next_sequence_number() -> int:
    """Autograd numbers the nodes of a thread in the order in which it makes them."""
    return torch.autograd._get_sequence_nr()


def sequence_number(node: torch.autograd.graph.Node) -> int:
    return node._sequence_nr()


def arguments_of(model: DistributedDataParallel) -> dict:
    """Those that would construct it again. DDP keeps most under their own names."""
    arguments = {name: value for name, value in vars(model).items() if name in ddp_argument_names() - {"device_mesh"}}
    if not model.bucket_bytes_cap_default:
        arguments["bucket_cap_mb"] = model.bucket_bytes_cap / 2**20
    return arguments


def construct_again(model: DistributedDataParallel, arguments: dict) -> None:
    """Gives `model` new buckets and no hook, in place, and without sending its weights where torch can leave that."""
    model._remove_autograd_hooks()
    skips = {"init_sync": False} if "init_sync" in ddp_argument_names() else {}
    DistributedDataParallel.__init__(model, model.module, **arguments | skips)
