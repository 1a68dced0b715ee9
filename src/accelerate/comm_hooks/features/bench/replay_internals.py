"""The private parts of autograd and DDP that `comm-bench` relies on to record a training step and to replay it."""

from operator import attrgetter

import torch
from torch.nn.parallel import DistributedDataParallel

from ...runtime.torch_internals import check_torch, ddp_argument_names


def check_torch_for_replay() -> None:
    """
    Raises `RuntimeError` if the installed torch lacks a private attribute that is needed to replay a training step for
    `comm-bench`, or to run the communication hooks at all.
    """
    read = attrgetter("autograd._get_sequence_nr", "nn.parallel.DistributedDataParallel._remove_autograd_hooks")
    check_torch(lambda: (read(torch), attrgetter("_sequence_nr")(torch.autograd.function.BackwardCFunction)))


def next_sequence_number() -> int:
    """
    Returns the sequence number that autograd will give to the next graph node that this thread creates.

    The numbers increase, so reading this before and after a forward pass gives the range of that pass's nodes.
    """
    return torch.autograd._get_sequence_nr()


def sequence_number(node: torch.autograd.graph.Node) -> int:
    """Returns the number that autograd gave to `node` on creation. Nodes made later by a thread have larger ones."""
    return node._sequence_nr()


def arguments_of(model: DistributedDataParallel) -> dict:
    """
    Returns the keyword arguments with which `DistributedDataParallel` would build `model` again, apart from
    `device_mesh`.

    DDP keeps most of its arguments as attributes of the same name. It keeps the bucket size in bytes.
    """
    arguments = {name: value for name, value in vars(model).items() if name in ddp_argument_names() - {"device_mesh"}}
    if not model.bucket_bytes_cap_default:
        arguments["bucket_cap_mb"] = model.bucket_bytes_cap / 2**20
    return arguments


def construct_again(model: DistributedDataParallel, arguments: dict) -> None:
    """
    Runs DDP's constructor on `model` again, in place, which gives `model` new buckets and no communication hook.

    DDP accepts only one hook and cannot remove it, so this is how a model gets another. Every rank must call this. The
    initial broadcast of the weights is skipped if the installed torch has the `init_sync` argument.

    `arguments` holds the keyword arguments for the constructor.
    """
    model._remove_autograd_hooks()
    no_broadcast = {"init_sync": False} if "init_sync" in ddp_argument_names() else {}
    DistributedDataParallel.__init__(model, model.module, **arguments | no_broadcast)
