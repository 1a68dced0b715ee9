"""The private parts of torch's optimizers and tensor subclasses that sharding relies on."""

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


# What `__torch_dispatch__` is called with. Plain DDP imports this file too, and must need no private name.
if TYPE_CHECKING:
    from torch._ops import OpOverload as Operator
else:
    Operator = type(torch.ops.aten.add.Tensor)
# What `Optimizer.step` takes.
Closure = Callable[[], object] | None
_TensorClass = TypeVar("_TensorClass", bound=Tensor)


def check_torch_for_sharding() -> None:
    """Raises if this torch lacks a private name that this file or the core needs."""
    read = attrgetter(
        "_C._DisableTorchDispatch",
        "nn.parallel.DistributedDataParallel._pre_forward",
        "optim.Optimizer.profile_hook_step",
        "Tensor._is_view",
        "Tensor._make_subclass",
    )
    check_torch(lambda: read(torch))


def without_dispatch() -> AbstractContextManager:
    """A block in which operators treat a subclass with `__torch_dispatch__` as an ordinary tensor."""
    return torch._C._DisableTorchDispatch()


def alias_as(tensor_class: type[_TensorClass], tensor: Tensor) -> _TensorClass:
    """A tensor of that class on the same memory."""
    if type(tensor) is Tensor:
        return Tensor._make_subclass(tensor_class, tensor)
    with without_subclasses(), without_dispatch():
        return Tensor._make_subclass(tensor_class, tensor)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def is_before_ddp_forward() -> bool:
    """Whether DDP is getting ready for a forward pass, which is when it rebuilds its buckets."""
    code = DistributedDataParallel._pre_forward.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


def take_over_zero(zero: Optimizer) -> tuple[type[Optimizer], dict, dict, bool]:
    """
    Strips a `ZeroRedundancyOptimizer` of its local optimizer. Returns the optimizer class that the user named, its
    arguments, this rank's state, and whether it was to overlap with DDP.
    """
    from torch.distributed.optim.utils import functional_optim_map

    check_torch(lambda: attrgetter("_optim_constructor", "_optim_defaults", "_overlap_with_ddp")(zero))
    originals = {functional: original for original, functional in functional_optim_map.items()}
    fields = vars(zero)
    optimizer_class = originals.get(fields["_optim_constructor"], fields["_optim_constructor"])
    state = dict(getattr(fields.pop("optim", None), "state", {}))
    return optimizer_class, fields["_optim_defaults"], state, fields["_overlap_with_ddp"]


def share_scaler_support(source: Optimizer, target: Optimizer) -> None:
    """Copies the flag by which GradScaler leaves unscaling and skipping to a fused optimizer."""
    vars(target)["_step_supports_amp_scaling"] = getattr(source, "_step_supports_amp_scaling", False)


def bare_copy(optimizer: Optimizer) -> Optimizer:
    """An optimizer of the same class and settings, with none of the user's hooks."""
    copy = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name != "step":
            vars(copy)[name] = OrderedDict() if name.startswith("_optimizer_") and name.endswith("_hooks") else value
    return copy


def bare_step(optimizer: Optimizer) -> None:
    """One step, without the global hooks and the profiler span, which belong to the user's call."""
    step = type(optimizer).step
    (vars(step)["__wrapped__"] if getattr(step, "hooked", False) else step)(optimizer)


def has_replaced_step(optimizer: Optimizer) -> bool:
    """Whether something other than a scheduler has put a function in place of `step`."""
    step = vars(optimizer).get("step")
    return not (step is None or inspect.ismethod(step) or hasattr(step, "_wrapped_by_lr_sched"))


def as_step(reference: Callable[[], Optimizer], run: Callable[[Closure], object]) -> Callable:
    """Makes `run(closure)` fit to be an optimizer's `step`: hooks fire once, and schedulers see that it was called."""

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
    vars(target).update({name: hooks for name, hooks in vars(source).items() if "state_dict_" in name})
