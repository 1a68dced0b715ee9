"""Lists the parameters that a DDP model averages."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ...collectives.memory_order import memory_order
from ...reducers.bucket import ParameterSpec


def averaged_parameters(model: DistributedDataParallel) -> dict[Tensor, bool]:
    """The parameters that DDP would average if it wrapped the module now, each with whether its gradient is sparse."""
    return {
        parameter: isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)) and module.sparse
        for prefix, module in model.module.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        # DDP joins names in this way even at the top level, and so averages an ignored parameter there.
        if parameter.requires_grad and f"{prefix}.{name}" not in model.parameters_to_ignore
    }


def _matches(name: str, pattern: str) -> bool:
    """Whether `pattern` matches some whole components of `name`, as `wte` does in `transformer.wte.weight`."""
    return any(fnmatchcase(f".{name}.", f"*.{form}.*") for form in (pattern, pattern.removeprefix("module.")))


def make_specs(
    model: DistributedDataParallel, averaged: Mapping[Tensor, bool], exclude: Collection[str]
) -> tuple[dict[Tensor, ParameterSpec], list[str]]:
    """A spec for each of `averaged`, and the `exclude` patterns that match none of them."""
    specs, unmatched = {}, set(exclude)
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.module.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name.replace("_orig_mod.", ""))
    for index, (parameter, sparse) in enumerate(averaged.items()):
        matched = {pattern for pattern in exclude if any(_matches(name, pattern) for name in names[parameter])}
        unmatched -= matched
        specs[parameter] = ParameterSpec(index, parameter, memory_order(parameter), bool(matched), sparse)
    return specs, sorted(unmatched)
