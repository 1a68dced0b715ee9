"""
Wraps the private parts of torch that the communication hooks rely on, and checks that they exist.

Keeping them in one file shows what must be checked for a new version of torch.
"""

import inspect
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from operator import attrgetter
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


_NEWEST_TESTED = "2.16"
# The NCCL backends that connect in their constructor, which therefore takes the GPU as an argument. From torch 2.15
# on, asking for "nccl" gives the first of them.
_CONNECTS_AT_ONCE = ("nccl2", "nccl-lazy")
# Calling either getter below raises `AttributeError` if a private name is missing. The first takes the module `torch`,
# and the second a DDP model. A test checks both lists against the code of this file and of `batched.py`.
_read_torch_names = attrgetter(
    "_C._current_graph_task_id",
    "_C.DisableTorchFunctionSubclass",
    "autograd._profiler_enabled",
    "autograd.Variable._execution_engine.queue_callback",
    "distributed._broadcast_coalesced",
    "distributed.distributed_c10d._abort_process_group",
    "distributed.distributed_c10d._get_process_group_store",
    "distributed.distributed_c10d._world.pg_map",
    "distributed.distributed_c10d._world.pg_names",
    "distributed.ProcessGroup._allgather_base",
    "distributed.ProcessGroup._device_types",
    "distributed.ProcessGroup._get_backend",
    "distributed.ProcessGroup._reduce_scatter_base",
    "distributed.ProcessGroup._register_backend",
    "distributed.ProcessGroup._set_default_backend",
    "distributed.ProcessGroup._set_group_name",
    "distributed.ProcessGroupGloo._Options._timeout",
    "Tensor._backward_hooks",
    "Tensor._post_accumulate_grad_hooks",
    "Tensor._version",
    *("_foreach_add_", "_foreach_copy_", "_foreach_mul_", "_foreach_norm", "_foreach_zero_"),
    *("_foreach_add", "_foreach_clamp_max_", "_foreach_clamp_min"),
)
read_ddp_names = attrgetter(
    "_comm_hooks", "_forward_pre_hooks", "_has_rebuilt_buckets", "_join_config.enable", "_use_python_reducer"
)


def check_torch(read_more: Callable[[], object] = lambda: None) -> None:
    """
    Raises `RuntimeError` if this version of torch lacks a private attribute or function that the communication hooks
    use.

    Call this function during set-up, so that the error does not come in the middle of a run. It checks only this rank.

    Args:
        read_more: Accesses any further private attributes that the caller needs, and so raises if one is missing.
    """
    try:
        _read_torch_names(torch)
        read_more()
    except (AttributeError, ImportError) as error:
        raise RuntimeError(
            f"Communication hooks, their statistics and sharded optimizers need a private name that torch "
            f"{torch.__version__} lacks: {error}. Install `torch=={_NEWEST_TESTED}.*` or a later accelerate, or train "
            "with no hook, report or sharded optimizer."
        ) from None


def default_group() -> dist.ProcessGroup:
    """Returns the default process group, or raises `ValueError` if `torch.distributed` is not initialized."""
    if dist.group.WORLD is None:
        raise ValueError("There is no process group yet. Call `torch.distributed.init_process_group` first.")
    return dist.group.WORLD


def all_groups() -> list[dist.ProcessGroup]:
    """
    Returns all process groups that torch has registered in this process.

    This function is also called in runs without a communication hook, where it must not fail. So if torch lacks its
    private list of groups, only the default group is returned, or no group before `init_process_group`.
    """
    with suppress(AttributeError):
        return list(dist.distributed_c10d._world.pg_map)
    return [default_group()] if dist.is_initialized() else []


def group_store(group: dist.ProcessGroup) -> dist.Store:
    """Returns the key-value store through which the ranks of `group` have found each other."""
    return dist.distributed_c10d._get_process_group_store(group)


def separate_connection(store: dist.Store) -> dist.Store:
    """
    Returns a new client of the same key-value store, for use on another thread.

    A blocking call on a store occupies that client's connection, so threads must not share a client. On a torch
    without `Store.clone`, the result lacks the key prefixes of `store`, and only a `TCPStore` gets a new connection.
    Any other kind of store is then returned itself.
    """
    if hasattr(store, "clone"):
        return store.clone()
    root = store
    while isinstance(root, dist.PrefixStore):
        root = root.underlying_store
    return dist.TCPStore(root.host, root.port, wait_for_workers=False) if isinstance(root, dist.TCPStore) else root


def group_backend(group: dist.ProcessGroup, device: torch.device) -> dist.ProcessGroup:
    """
    Returns the backend, such as a `ProcessGroupNCCL`, that `group` uses for `device`, without any debugging wrapper.
    """
    backend = group._get_backend(device)
    # A bare backend has all the methods of a process group that this package calls.
    return cast(dist.ProcessGroup, getattr(backend, "wrapped_pg", backend))


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    """
    Returns the timeout of the collectives of `group` on `device`, or torch's default if the backend does not tell.
    """
    options = getattr(group_backend(group, device), "options", None)
    return getattr(options, "_timeout", dist.constants.default_pg_timeout)


def backends_of(group: dist.ProcessGroup) -> dict[torch.device, dist.ProcessGroup]:
    """Returns the backend that `group` uses for each type of device, such as gloo for `cpu` and NCCL for `cuda`."""
    return {device: group_backend(group, device) for device in group._device_types}


def open_group_like(
    parent: dist.ProcessGroup, members: list[int], name: str, device: torch.device
) -> dist.ProcessGroup:
    """
    Opens a new process group of `members`, with the same backends and timeouts as `parent`. If `parent` has a backend
    for CPU tensors, the new group uses gloo for them.

    Only the members call this function. The new group is not in torch's registry of process groups, so
    `destroy_process_group` leaves it open.

    Args:
        members: Ranks of `parent`, including this rank.
        name: The group's name, and the prefix of its keys in the key-value store of `parent`. It must be new, and the
            same on all members.
        device: The device whose backend becomes the group's default.
    """
    store, rank, size = dist.PrefixStore(name, group_store(parent)), members.index(parent.rank()), len(members)
    global_ranks = [dist.get_global_rank(parent, member) for member in members]
    group, opened = dist.ProcessGroup(store, rank, size), {}
    for its_device, parent_backend in backends_of(parent).items():
        kind: type = dist.ProcessGroupGloo if its_device.type == "cpu" else type(parent_backend)
        if kind not in opened:
            settings: list = [timeout := group_timeout(parent, its_device)]
            if kind is not dist.ProcessGroupGloo:
                if not hasattr(parent_backend, "options"):
                    raise ValueError(f"{kind.__name__} cannot open a group for each machine. Set `within_node=flat`.")
                settings = [options := type(parent_backend.options)()]
                options._timeout, options.group_name, options.global_ranks_in_group = timeout, name, global_ranks
                if parent_backend.name() in _CONNECTS_AT_ONCE:
                    has_index = device.type == "cuda" and device.index is not None
                    group.bound_device_id = device if has_index else torch.device("cuda", torch.cuda.current_device())
                    settings.append(group.bound_device_id)
            opened[kind] = kind(dist.PrefixStore(its_device.type, store), rank, size, *settings)
        label = dist.Backend.backend_type_map.get(opened[kind].name(), dist.ProcessGroup.BackendType.CUSTOM)
        group._register_backend(its_device, label, opened[kind])
        if its_device.type == device.type:
            group._set_default_backend(label)
    group._set_group_name(cast("dist.distributed_c10d.GroupName", name))
    _attach_diagnostics(group, global_ranks)
    return group


def _attach_diagnostics(group: dist.ProcessGroup, global_ranks: list[int]) -> None:
    """
    Attaches torch's health check and flight recorder to `group`, as newer versions of torch do for their own groups.

    Does nothing on older versions, in which each backend records its collectives itself.

    `global_ranks` gives each member's rank in the default process group.
    """
    if health_check := getattr(dist.distributed_c10d, "HealthCheckHook", None):
        health_check.attach(group)
    if flight_recorder := getattr(dist.distributed_c10d, "FlightRecorderHook", None):
        # The recorder stops when its handle is dropped, so the finalizer holds the handle while the group lives.
        weakref.finalize(group, flight_recorder.attach(group, global_ranks).remove)


def abort_with_all_groups(groups: Sequence[dist.ProcessGroup]) -> None:
    """
    Aborts `groups`, which are missing from torch's registry of process groups, together with every group in that
    registry.

    Aborting one NCCL communicator can wait for a kernel that is stuck in another communicator. torch's function for
    aborting all groups avoids that, so `groups` are added to the registry and that function is called.
    """
    dist.distributed_c10d._world.pg_names.update({group: group.group_name for group in groups})
    dist.distributed_c10d._abort_process_group()


def is_profiling() -> bool:
    """Returns whether the torch profiler is recording on this thread."""
    return torch.autograd._profiler_enabled()


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """
    Queues `callback` to run when the current backward pass has computed all gradients.

    Callbacks run in the order in which they were queued. Call this function only during a backward pass.
    """
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def after_backward(callback: Callable[[], None]) -> None:
    """
    Queues `callback` to run at the end of the current backward pass, after DDP has written the averages into `.grad`.

    DDP writes them in a callback that it queues only after the communication hook has returned. So the first callback
    here just queues a second one, which then comes after DDP's.
    """
    at_end_of_backward(lambda: at_end_of_backward(callback))


def without_subclasses() -> AbstractContextManager:
    """Returns a context manager in which torch ignores the `__torch_function__` of tensor subclasses."""
    return torch._C.DisableTorchFunctionSubclass()


def all_gather_into(group: dist.ProcessGroup, received: Tensor, sent: Tensor) -> dist.Work:
    """
    Starts an all-gather of each rank's `sent` into the single tensor `received`, and returns the `Work` to wait on.

    Unlike the all-gather into a list of tensors, this needs no extra copy for each rank.
    """
    return group._allgather_base(received, sent)


def reduce_scatter_into(group: dist.ProcessGroup, received: Tensor, sent: Tensor) -> dist.Work:
    """
    Starts a reduce-scatter that sums `sent` over the ranks, and leaves this rank's equal part of the sum in
    `received`.
    """
    return group._reduce_scatter_base(received, sent, dist.ReduceScatterOptions())


def broadcast_from_first(tensors: list[Tensor], group: dist.ProcessGroup) -> None:
    """
    Overwrites `tensors` on every rank with those of the group's rank 0. Every rank must call this function.

    This is the broadcast that DDP uses for weights and buffers, which joins the tensors into messages of about 250
    MiB.
    """
    if tensors:
        dist._broadcast_coalesced(group, tensors, 250 * 2**20, 0)


def version_of(tensor: Tensor) -> int:
    """
    Returns the tensor's version counter, which grows with each change in place.

    Changes through `.data` are not counted. A tensor made under `inference_mode` has no counter, and gives 0.
    """
    return 0 if tensor.is_inference() else tensor._version


def has_gradient_hook(parameter: Tensor) -> bool:
    """Returns whether `parameter` has a hook from `register_hook` or `register_post_accumulate_grad_hook`."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def has_optimizer_in_backward(model: DistributedDataParallel) -> bool:
    """
    Returns whether torch's `_apply_optimizer_in_backward` was used on a parameter that DDP does not ignore.

    DDP then registers a communication hook of its own, which leaves no room for another.
    """
    named = model.module.named_parameters()
    return any(hasattr(p, "_in_backward_optimizers") for name, p in named if name not in model.parameters_to_ignore)


def backward_pass() -> int:
    """Returns autograd's id of the backward pass that is running on this thread, or -1 outside any backward pass."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return backward_pass() != -1


def has_rebuilt_buckets(model: DistributedDataParallel) -> bool:
    """
    Returns whether DDP has rebuilt its buckets, which it does once, early in training, to match the order of the
    gradients.
    """
    return model._has_rebuilt_buckets


def uses_python_reducer(model: DistributedDataParallel) -> bool:
    """Returns whether the model was wrapped in Dynamo's `python_reducer` mode, which replaces DDP's usual buckets."""
    return model._use_python_reducer


def ddp_argument_names() -> set[str]:
    """
    Returns the names of the arguments that the constructor of `DistributedDataParallel` takes in this version of
    torch.
    """
    return set(inspect.signature(DistributedDataParallel).parameters)


def takes_bucket_list() -> bool:
    """
    Returns whether DDP's constructor accepts `bucket_cap_mb_list`, which gives each bucket its own size.

    Older versions of torch do not, and neither does Dynamo's `python_reducer` mode.
    """
    # This runs before `check_torch`, so it must not fail if the private function is missing.
    mode = getattr(torch._dynamo.utils, "get_optimize_ddp_mode", None)
    return "bucket_cap_mb_list" in ddp_argument_names() and mode is not None and mode() != "python_reducer"


def comm_hooks(model: DistributedDataParallel) -> list[Callable | None]:
    """
    Returns the hooks that have been passed to the model's `register_comm_hook`. In a copied model, an entry may be
    `None`.
    """
    return [hook for hook, _ in model._comm_hooks]


def without_compilation(model: torch.nn.Module) -> torch.nn.Module:
    """Returns the original module if `model` is the result of `torch.compile`, and otherwise `model` itself."""
    return model.get_submodule("_orig_mod") if isinstance(model, torch._dynamo.eval_frame.OptimizedModule) else model


def forward_pre_hooks(model: torch.nn.Module) -> dict:
    """Returns the module's own dictionary of forward pre-hooks. Changing the dictionary changes the module's hooks."""
    return model._forward_pre_hooks


def is_in_join(model: DistributedDataParallel) -> bool:
    """Returns whether torch's `Join` context manager, for ranks with uneven inputs, has been enabled for `model`."""
    return model._join_config.enable


def has_joined(model: DistributedDataParallel) -> bool:
    """
    Returns whether this rank has run out of inputs under torch's `Join`. Call this function only from a communication
    hook.

    Such a rank runs no backward pass, but DDP still calls the hook with zeros to match the other ranks. So a call
    outside any backward pass identifies that rank.
    """
    return is_in_join(model) and not is_in_backward()


def averages_over_active_ranks(model: DistributedDataParallel) -> bool:
    """
    Returns whether `model` runs under `Join(divide_by_initial_world_size=False)`.

    DDP is then meant to divide the gradients by the number of ranks that still have inputs.
    """
    return is_in_join(model) and not getattr(model, "_divide_by_initial_world_size", True)
