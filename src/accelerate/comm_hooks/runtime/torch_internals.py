"""Every private part of torch that the hooks and the sharded optimizer rely on. Look here first when torch changes."""

import inspect
import traceback
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer


# What `Optimizer.step` takes.
Closure = Callable[[], object] | None
# What `__torch_dispatch__` is called with.
Operator = torch._ops.OpOverload
_TensorClass = TypeVar("_TensorClass", bound=Tensor)


def default_group() -> dist.ProcessGroup:
    return dist.distributed_c10d._get_default_group()


def all_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map)


def group_store(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def separate_connection(store: dist.Store) -> dist.Store:
    """The same store, through a client that no other thread can be blocking in."""
    if hasattr(store, "clone"):
        return store.clone()
    root = store
    while isinstance(root, dist.PrefixStore):
        root = root.underlying_store
    return dist.TCPStore(root.host, root.port, wait_for_workers=False) if isinstance(root, dist.TCPStore) else root


def group_backend(group: dist.ProcessGroup, device: torch.device) -> dist.ProcessGroup:
    backend = group._get_backend(device)
    # A backend has the methods of a process group that we call.
    return cast(dist.ProcessGroup, getattr(backend, "wrapped_pg", backend))


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    options = getattr(group_backend(group, device), "options", None)
    return getattr(options, "_timeout", dist.constants.default_pg_timeout)


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the current backward pass has computed everything, after the callbacks queued before."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` once DDP has written the gradients. DDP queues its own callback after the hook's, hence two."""
    at_end_of_backward(lambda: at_end_of_backward(callback))


def without_subclasses() -> AbstractContextManager:
    return torch._C.DisableTorchFunctionSubclass()


def without_dispatch() -> AbstractContextManager:
    """A block in which operators treat a subclass with `__torch_dispatch__` as an ordinary tensor."""
    return torch._C._DisableTorchDispatch()


def alias_as(tensor_class: type[_TensorClass], tensor: Tensor) -> _TensorClass:
    """A tensor of that class on the same memory."""
    with without_subclasses(), without_dispatch():
        return Tensor._make_subclass(tensor_class, tensor)


def all_gather_into(group: dist.ProcessGroup, received: Tensor, sent: Tensor) -> dist.Work:
    """Unlike the all-gather of a list, this takes no copy for each rank."""
    return group._allgather_base(received.view(-1), sent.view(-1))


def version_of(tensor: Tensor) -> int:
    """Counts the changes in place, except through `data` or under `inference_mode`."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def backward_pass() -> int:
    """A number for the backward pass that is running, or -1."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return backward_pass() != -1


def compiled_frames() -> int:
    """How often Dynamo has set out to compile a function."""
    return torch._dynamo.utils.counters["frames"]["total"]


def is_before_ddp_forward() -> bool:
    """Whether DDP is getting ready for a forward pass, which is when it rebuilds its buckets."""
    code = DistributedDataParallel._pre_forward.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


def has_rebuilt_buckets(model: DistributedDataParallel) -> bool:
    return model._has_rebuilt_buckets


def uses_python_reducer(model: DistributedDataParallel) -> bool:
    return getattr(model, "_use_python_reducer", False)


def ddp_argument_names() -> set[str]:
    return set(inspect.signature(DistributedDataParallel).parameters)


def takes_bucket_list() -> bool:
    """Whether DDP can give each bucket a size of its own. Older versions and the Python reducer cannot."""
    known = "bucket_cap_mb_list" in ddp_argument_names()
    return known and torch._dynamo.utils.get_optimize_ddp_mode() != "python_reducer"


def comm_hooks(model: DistributedDataParallel) -> list[Callable | None]:
    """What the model's `register_comm_hook` has been called with."""
    return [hook for hook, _ in model._comm_hooks]


def without_compilation(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside the result of `torch.compile`, or else `model`."""
    return model._orig_mod if isinstance(model, torch._dynamo.OptimizedModule) else model


def forward_pre_hooks(model: torch.nn.Module) -> dict:
    return model._forward_pre_hooks


def is_in_join(model: DistributedDataParallel) -> bool:
    return model._join_config.enable


def has_joined(model: DistributedDataParallel) -> bool:
    """Whether this rank has run out of inputs. DDP then calls the hook outside any backward pass."""
    return is_in_join(model) and not is_in_backward()


def averages_over_active_ranks(model: DistributedDataParallel) -> bool:
    return is_in_join(model) and not getattr(model, "_divide_by_initial_world_size", True)


def take_over_zero(zero: Optimizer) -> tuple[type[Optimizer], dict, dict, bool]:
    """
    Strips a `ZeroRedundancyOptimizer` of its local optimizer. Returns the optimizer class that the user named, its
    arguments, this rank's state, and whether it was to overlap with DDP.
    """
    from torch.distributed.optim.utils import functional_optim_map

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
    hooked = Optimizer.profile_hook_step(lambda optimizer, closure=None: run(closure))

    def step(closure: Closure = None) -> object:
        vars(reference())["_opt_called"] = True
        return hooked(reference(), closure)

    vars(step)["_wrapped_by_lr_sched"] = True
    return step


def share_state_dict_hooks(source: Optimizer, target: Optimizer) -> None:
    vars(target).update({name: hooks for name, hooks in vars(source).items() if "state_dict_" in name})
