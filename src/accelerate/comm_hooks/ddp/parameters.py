"""Lists the parameters that a DDP model averages."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..averaging.bucket import ParameterSpec
from ..averaging.exclusion import Exclusion
from ..collectives.memory_order import memory_order


def averaged_parameters(model: DistributedDataParallel) -> dict[Tensor, bool]:
    """The parameters that DDP would average if it wrapped the module now, each with whether its gradient is sparse."""
    return {
        parameter: isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)) and module.sparse
        for prefix, module in model.module.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        # DDP joins names in this way even at the top level, and so averages an ignored parameter there.
        if parameter.requires_grad and f"{prefix}.{name}" not in model.parameters_to_ignore
    }


def shared_buffers(model: DistributedDataParallel) -> dict[str, Tensor]:
    """The buffers that DDP would broadcast, by name."""
    return {name: buffer for name, buffer in model.module.named_buffers() if name not in model.parameters_to_ignore}


def names_of(model: DistributedDataParallel) -> dict[Tensor, list[str]]:
    """Each parameter's names, of which a tied one has several."""
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.module.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def make_specs(
    names: Mapping[Tensor, list[str]], averaged: Mapping[Tensor, bool], exclusion: Exclusion
) -> dict[Tensor, ParameterSpec]:
    """A spec for each of `averaged`."""
    return {
        parameter: ParameterSpec(index, parameter, memory_order(parameter), exclusion.covers(names[parameter]), sparse)
        for index, (parameter, sparse) in enumerate(averaged.items())
    }
