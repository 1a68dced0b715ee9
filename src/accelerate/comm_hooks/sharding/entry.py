"""Decides whether and how an optimizer is sharded."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ..registry import SHARDERS, parameters_of
from ..torch_internals import bare_copy, has_replaced_step, share_scaler_support, take_over_zero
from .state import to_cpu


# Each element's update depends on that element alone, so any slice can be stepped by itself.
_ELEMENTWISE = {"ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"}
# Each parameter's update depends on that parameter alone.
_PER_PARAMETER = {"Adafactor", "Muon", "SparseAdam"}


def _is_one_of(optimizer_class: type, names: set[str]) -> bool:
    """A subclass may change the update, so it does not count."""
    return optimizer_class.__name__ in names and optimizer_class.__module__.startswith(
        ("torch.optim", "transformers.optimization")
    )


def _is_zero(optimizer: Any) -> bool:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer)


def shard_if_asked(optimizer: Any, requested: bool, device: torch.device) -> bool:
    """Shards a `ZeroRedundancyOptimizer`, or any other if `requested`. Returns whether it did."""
    if optimizer in SHARDERS or not (requested or _is_zero(optimizer)):
        return False
    from .sharder import Sharder

    if _is_zero(optimizer):
        group = optimizer.process_group
        stepper, overlaps = _plain_optimizer_for(optimizer)
        scatters, known_to_be_alike = requested or overlaps, True
    else:
        group, stepper, scatters, known_to_be_alike = dist.group.WORLD, bare_copy(optimizer), True, False
        _refuse_unknown(optimizer)
    may_slice = _is_one_of(type(stepper), _ELEMENTWISE)
    SHARDERS[optimizer] = Sharder(optimizer, stepper, group, device, may_slice, scatters, known_to_be_alike)
    return True


def _refuse_lbfgs(optimizer_class: Any) -> None:
    if isinstance(optimizer_class, type) and issubclass(optimizer_class, torch.optim.LBFGS):
        raise ValueError("LBFGS cannot be sharded: its update couples all parameters. Use it unsharded.")


def _refuse_unknown(optimizer: Any) -> None:
    optimizer_class = type(optimizer)
    _refuse_lbfgs(optimizer_class)
    if not _is_one_of(optimizer_class, _ELEMENTWISE | _PER_PARAMETER) or has_replaced_step(optimizer):
        raise ValueError(
            f"`shard_optimizer` does not know how this {optimizer_class.__name__} updates, so it cannot split it "
            f"safely. It knows torch's own {', '.join(sorted(_ELEMENTWISE | _PER_PARAMETER))}. Turn it off, or, if "
            "each parameter's update depends on that parameter alone, use `ZeroRedundancyOptimizer(parameters, "
            "optimizer_class)`, which gives each rank whole parameters."
        )


def _plain_optimizer_for(zero: Any) -> tuple[Optimizer, bool]:
    """Makes `zero` the holder of a plain optimizer's groups and state."""
    optimizer_class, arguments, state, overlaps = take_over_zero(zero)
    _refuse_lbfgs(optimizer_class)
    stepper = optimizer_class(zero.param_groups, **arguments)
    # It may have been loaded or stepped before `prepare`.
    parameters = parameters_of(zero)
    parts: list[Any] = [None] * zero.world_size
    own = {index: to_cpu(state[parameter]) for index, parameter in enumerate(parameters) if state.get(parameter)}
    dist.all_gather_object(parts, own, zero.process_group)
    stepper.state.update({parameters[index]: values for part in parts for index, values in part.items()})
    zero.param_groups, zero.defaults, zero.state = stepper.param_groups, stepper.defaults, stepper.state
    share_scaler_support(stepper, zero)
    return stepper, overlaps
