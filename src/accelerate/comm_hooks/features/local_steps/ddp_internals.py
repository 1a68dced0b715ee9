"""Wraps the private parts of DDP that are needed for local steps (averaging weights in place of gradients)."""

from operator import attrgetter

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


def read_private_names(model: DistributedDataParallel) -> object:
    """
    Reads the private attributes of DDP that this module uses, and so raises `AttributeError` if torch lacks any.

    It is called during set-up, so that the error does not come in the middle of a run. The result is not used.
    """
    return attrgetter("reducer._update_process_group")(model), attrgetter("nn.parallel.distributed._find_tensors")(
        torch
    )


def find_unused_parameters_over(model: DistributedDataParallel, group: dist.ProcessGroup) -> None:
    """
    Makes DDP use `group` for the all-reduce with which `find_unused_parameters=True` finds unused parameters.

    Call this function outside DDP's communication hook. It does nothing if the model lacks that option or has
    `static_graph`. Such a model's reducer stays on all ranks: it communicates only once, to give every rank the same
    buckets. `model.process_group` is never changed, because the model could then not be copied or pickled.
    """
    if model.find_unused_parameters and not model.static_graph:
        model.reducer._update_process_group(group)


def tensors_in(output: object) -> list[Tensor]:
    """Returns the tensors that DDP finds in a model's output, which may be nested lists, dicts and dataclasses."""
    return list(torch.nn.parallel.distributed._find_tensors(output))
