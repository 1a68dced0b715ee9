"""Lists the parameters that a DDP model averages, and the buffers that it broadcasts."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..averaging.bucket import ParameterSpec
from ..averaging.exclusion import Exclusion
from ..collectives.memory_order import memory_order


def averaged_parameters(model: DistributedDataParallel) -> dict[Tensor, bool]:
    """
    Returns the parameters that DDP averages, each mapped to whether its gradient is sparse.

    This repeats the selection that DDP's constructor makes, with the parameters' current `requires_grad`.
    """
    return {
        parameter: isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)) and module.sparse
        for prefix, module in model.module.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        # DDP builds the name in this way even for a parameter of the root module, which gives ".weight". So DDP
        # averages such a parameter even if "weight" is to be ignored, and this function must agree.
        if parameter.requires_grad and f"{prefix}.{name}" not in model.parameters_to_ignore
    }


def shared_buffers(model: DistributedDataParallel) -> dict[str, Tensor]:
    """Returns the module's buffers by name, without those that DDP has been told to ignore."""
    return {name: buffer for name, buffer in model.module.named_buffers() if name not in model.parameters_to_ignore}


def names_of(model: DistributedDataParallel) -> dict[Tensor, list[str]]:
    """Returns the names of each parameter in the wrapped module. A tied parameter has several names."""
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.module.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def make_specs(
    names: Mapping[Tensor, list[str]], averaged: Mapping[Tensor, bool], exclusion: Exclusion
) -> dict[Tensor, ParameterSpec]:
    """
    Returns a description (`ParameterSpec`) of each parameter of `averaged`, keyed by the parameter.

    A description holds the parameter's position in `averaged`, the order of its dimensions in memory, whether its
    gradient is sent uncompressed, and whether its gradient is sparse.

    Args:
        names: Each parameter's names, which are matched against `exclusion`.
        averaged: Maps each parameter to whether its gradient is sparse.
        exclusion: Selects the parameters whose gradients are sent uncompressed.
    """
    return {
        parameter: ParameterSpec(index, parameter, memory_order(parameter), exclusion.covers(names[parameter]), sparse)
        for index, (parameter, sparse) in enumerate(averaged.items())
    }
