"""The private parts of DDP that local steps rely on."""

from operator import attrgetter

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


def read_private_names(model: DistributedDataParallel) -> object:
    return attrgetter("reducer._update_process_group")(model), attrgetter("nn.parallel.distributed._find_tensors")(
        torch
    )


def find_unused_parameters_over(model: DistributedDataParallel, group: dist.ProcessGroup) -> None:
    """
    Moves the all-reduce that `find_unused_parameters` takes at every step to `group`. Call it outside DDP's hooks.

    Any other reducer stays on all ranks: it communicates only once, to give every rank the same buckets. The model
    keeps its `process_group`, without which the model could not be copied or pickled.
    """
    if model.find_unused_parameters and not model.static_graph:
        model.reducer._update_process_group(group)


def tensors_in(output: object) -> list[Tensor]:
    """The tensors that DDP finds in a model's output, which may be nested lists, dicts and dataclasses."""
    return list(torch.nn.parallel.distributed._find_tensors(output))
