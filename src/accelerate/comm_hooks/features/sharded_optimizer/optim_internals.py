"""Holds the private parts of torch's optimizers and tensor subclasses that sharding relies on."""

import inspect
import traceback
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ...runtime.torch_internals import check_torch, without_subclasses


# The type of the operator that `__torch_dispatch__` receives. Training without sharding imports this file too, so the
# import must not depend on a private name of torch.
if TYPE_CHECKING:
    from torch._ops import OpOverload as Operator
else:
    Operator = type(torch.ops.aten.add.Tensor)
# The type of the argument of `Optimizer.step`.
Closure = Callable[[], object] | None
_TensorClass = TypeVar("_TensorClass", bound=Tensor)


def check_torch_for_sharding() -> None:
    """
    Raises a clear error if the installed torch lacks one of the private names that optimizer sharding relies on, or
    one of those that the rest of this package relies on.
    """
    read = attrgetter(
        "_C._DisableTorchDispatch",
        "nn.parallel.DistributedDataParallel._pre_forward",
        "optim.Optimizer.profile_hook_step",
        "Tensor._is_view",
        "Tensor._make_subclass",
    )
    check_torch(lambda: read(torch))


def without_dispatch() -> AbstractContextManager:
    """
    Returns a context manager in which operators skip `__torch_dispatch__`, and treat subclasses as plain tensors.
    """
    return torch._C._DisableTorchDispatch()


def alias_as(tensor_class: type[_TensorClass], tensor: Tensor) -> _TensorClass:
    """Returns a tensor of class `tensor_class` that shares the memory of `tensor`."""
    if type(tensor) is Tensor:
        return Tensor._make_subclass(tensor_class, tensor)
    with without_subclasses(), without_dispatch():
        return Tensor._make_subclass(tensor_class, tensor)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def is_before_ddp_forward() -> bool:
    """
    Returns whether the caller is running inside DDP's `_pre_forward`, which is where DDP rebuilds its buckets.

    The rebuild may copy each gradient into a new bucket, and a sharded gradient must allow that `copy_` while it
    refuses the script's. Both reach the tensor subclass as the same operator, and DDP has no hook or flag for the
    rebuild. So only the call stack can tell the two apart.
    """
    code = DistributedDataParallel._pre_forward.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


def take_over_zero(zero: Optimizer) -> tuple[type[Optimizer], dict, dict, bool]:
    """
    Removes the local optimizer (`zero.optim`) from the `ZeroRedundancyOptimizer` `zero`, and returns what is needed to
    build a replacement.

    The result is the optimizer class that the user named, the keyword arguments for that class, this rank's optimizer
    state, and the value of `overlap_with_ddp`.
    """
    from torch.distributed.optim.utils import functional_optim_map

    check_torch(lambda: attrgetter("_optim_constructor", "_optim_defaults", "_overlap_with_ddp")(zero))
    originals = {functional: original for original, functional in functional_optim_map.items()}
    fields = vars(zero)
    optimizer_class = originals.get(fields["_optim_constructor"], fields["_optim_constructor"])
    state = dict(getattr(fields.pop("optim", None), "state", {}))
    return optimizer_class, fields["_optim_defaults"], state, fields["_overlap_with_ddp"]


def share_scaler_support(source: Optimizer, target: Optimizer) -> None:
    """
    Copies from `source` to `target` the flag that tells `GradScaler` to leave unscaling to a fused optimizer.

    With that flag, the optimizer also skips the step by itself after an overflow.
    """
    vars(target)["_step_supports_amp_scaling"] = getattr(source, "_step_supports_amp_scaling", False)


def bare_copy(optimizer: Optimizer) -> Optimizer:
    """Returns a shallow copy of `optimizer` without the user's hooks, and without any wrapper around its `step`."""
    copy = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name != "step":
            vars(copy)[name] = OrderedDict() if name.startswith("_optimizer_") and name.endswith("_hooks") else value
    return copy


def bare_step(optimizer: Optimizer) -> None:
    """
    Runs the `step` of the optimizer's class, without step hooks and without the range that torch records for the
    profiler around a step.

    The hooks and the range belong to the script's one call of `step()` on a sharded optimizer. During that call this
    function may run many times, on a few parameters each time.
    """
    step = type(optimizer).step
    (vars(step)["__wrapped__"] if getattr(step, "hooked", False) else step)(optimizer)


def has_replaced_step(optimizer: Optimizer) -> bool:
    """
    Returns whether something other than a learning rate scheduler has replaced `step` on the `optimizer` instance. A
    bound method does not count as a replacement.
    """
    step = vars(optimizer).get("step")
    return not (step is None or inspect.ismethod(step) or hasattr(step, "_wrapped_by_lr_sched"))


def as_step(reference: Callable[[], Optimizer], run: Callable[[Closure], object]) -> Callable:
    """
    Wraps `run(closure)` so that it can be assigned to `optimizer.step`.

    The wrapper fires the optimizer's step hooks once for each call, and lets learning rate schedulers see that a step
    was taken.

    Args:
        reference: Returns the optimizer. Holding the optimizer itself would make a reference cycle.
    """

    # Dynamo cannot trace locks and collectives, so a compiled caller runs this eagerly.
    @torch.compiler.disable
    @Optimizer.profile_hook_step
    def hooked(optimizer: Optimizer, closure: Closure = None) -> object:
        return run(closure)

    def step(closure: Closure = None) -> object:
        vars(reference())["_opt_called"] = True
        return hooked(reference(), closure)

    vars(step)["_wrapped_by_lr_sched"] = True
    return step


def share_state_dict_hooks(source: Optimizer, target: Optimizer) -> None:
    """Makes `target` run the same hooks as `source` before and after `state_dict` and `load_state_dict`."""
    vars(target).update({name: hooks for name, hooks in vars(source).items() if "state_dict_" in name})
