"""Decides whether an optimizer is to be sharded and how, and refuses optimizers that cannot be sharded safely."""

import inspect
import sys
import weakref
from functools import partial
from typing import NoReturn

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ...config.settings import Settings
from ...preparation.registry import process_registry
from ...runtime.optimizers import parameters_of
from ...runtime.plain_data import broadcast_data
from .assignment import Assignment
from .optim_internals import bare_copy, has_replaced_step, share_scaler_support, take_over_zero
from .optimizer import OptimizerSharding
from .state_format import to_cpu


# Each element's update depends on that element alone, so any shard can be stepped by itself.
_ELEMENTWISE = {"ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"}
# Each parameter's update depends on that parameter alone.
_PER_PARAMETER = {"Adafactor", "Muon", "SparseAdam"}


def _is_one_of(optimizer_class: type, names: set[str]) -> bool:
    """
    Returns whether `optimizer_class` is a class of torch or transformers whose name is in `names`.

    The check uses the class's own name and module, which must be in `torch.optim` or `transformers.optimization`. So a
    user's subclass does not count, because it may change the update rule.
    """
    packages = ("torch.optim", "transformers.optimization")
    return optimizer_class.__name__ in names and optimizer_class.__module__.startswith(packages)


def is_zero(optimizer: Optimizer) -> bool:
    """Returns whether `optimizer` is a `ZeroRedundancyOptimizer`, without importing torch's module for that class."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer)


def shard_if_asked(
    optimizer: Optimizer, settings: Settings, device: torch.device, ddp_group: dist.ProcessGroup | None
) -> OptimizerSharding | None:
    """
    Shards `optimizer` in place if it is a `ZeroRedundancyOptimizer`, or if `settings` turn `shard_optimizer` on.

    Returns the `OptimizerSharding` (the object that now implements the optimizer's `step` and `state_dict`), or `None`
    if no sharding was asked for. Raises if the optimizer cannot be sharded safely. All ranks must call this function.
    The parameters are only assigned to ranks afterwards, by the result's `connect` method.

    Args:
        ddp_group: The process group that DDP will use for a model that is prepared after this optimizer.
    """
    scatters = "shard_gradients" in settings.fields
    if is_zero(optimizer):
        group = vars(optimizer)["process_group"]
        inner, overlaps = _plain_optimizer_for(optimizer, group, device)
        scatters, assumes_equal_gradients = scatters or overlaps, True
    elif "shard_optimizer" in settings.fields:
        groups = [handle.group for handle in process_registry().owners(parameters_of(optimizer))]
        group = next(iter(groups), settings.all_options.get("process_group") or ddp_group or dist.group.WORLD)
        inner, assumes_equal_gradients = bare_copy(optimizer), False
        _refuse_unknown(optimizer)
    else:
        return None
    is_elementwise = _is_one_of(type(inner), _ELEMENTWISE)
    assignment = Assignment(group, settings, is_elementwise, scatters, assumes_equal_gradients)
    return OptimizerSharding(optimizer, inner, assignment, device)


def _refuse_lbfgs(optimizer_class: object) -> None:
    if isinstance(optimizer_class, type) and issubclass(optimizer_class, torch.optim.LBFGS):
        raise ValueError("LBFGS cannot be sharded: its update couples all parameters. Use it unsharded.")


def _refuse_unknown(optimizer: Optimizer) -> None:
    """Raises unless the optimizer's update rule is known to be safe to split between ranks."""
    optimizer_class = type(optimizer)
    _refuse_lbfgs(optimizer_class)
    if not _is_one_of(optimizer_class, _ELEMENTWISE | _PER_PARAMETER) or has_replaced_step(optimizer):
        raise ValueError(
            f"`shard_optimizer` does not know how this {optimizer_class.__name__} updates, so it cannot split it "
            f"safely. It knows torch's own {', '.join(sorted(_ELEMENTWISE | _PER_PARAMETER))}. Turn it off, or, if "
            "each parameter's update depends on that parameter alone, use `ZeroRedundancyOptimizer(parameters, "
            "optimizer_class)`, which gives each rank whole parameters."
        )


def _refuse_overrides(zero: Optimizer) -> None:
    """Raises if a subclass of `ZeroRedundancyOptimizer` overrides a method that sharding is about to replace."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    for name in ("step", "state_dict", "load_state_dict", "add_param_group"):
        if inspect.unwrap(getattr(type(zero), name)) is not inspect.unwrap(getattr(ZeroRedundancyOptimizer, name)):
            raise ValueError(
                f"{type(zero).__name__} overrides `{name}`, which `prepare` replaces when it shards the optimizer. "
                "Move that code into the class that you pass as `optimizer_class`, or into a step hook."
            )


def _refuse_method(optimizer_class: type, name: str, *arguments: object, **keywords: object) -> NoReturn:
    raise RuntimeError(
        f"`{optimizer_class.__name__}.{name}` cannot run on a sharded optimizer, as each rank holds the state of only "
        f"some parameters. Use {optimizer_class.__name__} by itself, without `ZeroRedundancyOptimizer`."
    )


def _expose_class_attributes(zero: Optimizer, optimizer_class: type) -> None:
    """
    Gives the `ZeroRedundancyOptimizer` `zero` the public attributes that only `optimizer_class` has.

    A constant is copied, and a property is skipped. A method, such as the `train` of a schedule-free optimizer,
    becomes a function that raises. Leaving the method out would be silently wrong, because accelerate skips such a
    call if the method is missing. `zero.optim` is also set to refer to `zero` itself.
    """
    for name in set(dir(optimizer_class)) - set(dir(zero)):
        value = getattr(optimizer_class, name)
        if not (name.startswith("_") or isinstance(value, property)):
            vars(zero)[name] = partial(_refuse_method, optimizer_class, name) if callable(value) else value
    vars(zero)["optim"] = weakref.proxy(zero)


def _plain_optimizer_for(zero: Optimizer, group: dist.ProcessGroup, device: torch.device) -> tuple[Optimizer, bool]:
    """
    Builds an ordinary optimizer of the class that the `ZeroRedundancyOptimizer` `zero` wraps.

    Returns the new optimizer, and whether `zero` was made with `overlap_with_ddp=True`. Afterwards `zero` shares its
    parameter groups and state with the new optimizer. The ranks broadcast any state that they have, so all must call
    this function.
    """
    _refuse_overrides(zero)
    optimizer_class, arguments, state, overlaps = take_over_zero(zero)
    _refuse_lbfgs(optimizer_class)
    inner = optimizer_class(zero.param_groups, **arguments)
    # `zero` has state if it was loaded or stepped before `prepare`. Every rank gets all of it, to be sharded anew.
    parameters = parameters_of(zero)
    own = {index: to_cpu(state[parameter]) for index, parameter in enumerate(parameters) if state.get(parameter)}
    for rank in range(group.size()):
        inner.state.update({parameters[i]: values for i, values in broadcast_data(own, rank, group, device).items()})
    zero.param_groups, zero.defaults, zero.state = inner.param_groups, inner.defaults, inner.state
    share_scaler_support(inner, zero)
    _expose_class_attributes(zero, optimizer_class)
    return inner, overlaps
