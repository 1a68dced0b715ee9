"""The private parts of torch that the core relies on, and the check that they exist."""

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
# The NCCL backends that connect in their constructor, which therefore takes the GPU. From torch 2.15 on, asking for
# "nccl" gives the first.
_CONNECTS_AT_ONCE = ("nccl2", "nccl-lazy")
# A test holds these two lists to the code of this file and of `batched.py`.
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
    Raises now, rather than in the middle of a run, if this torch lacks a private name that we need.

    Args:
        read_more: Reads the names that only the caller needs.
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
    if dist.group.WORLD is None:
        raise ValueError("There is no process group yet. Call `torch.distributed.init_process_group` first.")
    return dist.group.WORLD


def all_groups() -> list[dist.ProcessGroup]:
    """Plain DDP calls this too, so on a torch that lacks the name it makes do with the default group."""
    with suppress(AttributeError):
        return list(dist.distributed_c10d._world.pg_map)
    return [default_group()] if dist.is_initialized() else []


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


def backends_of(group: dist.ProcessGroup) -> dict[torch.device, dist.ProcessGroup]:
    """By type of device."""
    return {device: group_backend(group, device) for device in group._device_types}


def open_group_like(
    parent: dist.ProcessGroup, members: list[int], name: str, device: torch.device
) -> dist.ProcessGroup:
    """
    Opens a process group of some `members` of `parent`, with the same backends and timeouts. CPU tensors always go by
    gloo. Only the members take part, and torch does not list the group, so `destroy_process_group` leaves it open.
    """
    store, rank, size = dist.PrefixStore(name, group_store(parent)), members.index(parent.rank()), len(members)
    global_ranks = [dist.get_global_rank(parent, member) for member in members]
    group, opened = dist.ProcessGroup(store, rank, size), {}
    for its_device, model in backends_of(parent).items():
        kind: type = dist.ProcessGroupGloo if its_device.type == "cpu" else type(model)
        if kind not in opened:
            settings: list = [timeout := group_timeout(parent, its_device)]
            if kind is not dist.ProcessGroupGloo:
                if not hasattr(model, "options"):
                    raise ValueError(f"{kind.__name__} cannot open a group for each machine. Set `within_node=flat`.")
                settings = [options := type(model.options)()]
                options._timeout, options.group_name, options.global_ranks_in_group = timeout, name, global_ranks
                if model.name() in _CONNECTS_AT_ONCE:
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
    Attaches the health check and the flight recorder, as newer versions of torch do for their own groups. In older
    versions each backend records its collectives itself.
    """
    if health_check := getattr(dist.distributed_c10d, "HealthCheckHook", None):
        health_check.attach(group)
    if flight_recorder := getattr(dist.distributed_c10d, "FlightRecorderHook", None):
        # The recorder stops when its handle is dropped, so the finalizer holds the handle while the group lives.
        weakref.finalize(group, flight_recorder.attach(group, global_ranks).remove)


def abort_with_all_groups(groups: Sequence[dist.ProcessGroup]) -> None:
    """
    Aborts `groups`, which torch does not list, together with every group that torch does list. Aborting one NCCL
    communicator can wait for a kernel that is stuck in another, and torch's own function knows how to avoid that.
    """
    dist.distributed_c10d._world.pg_names.update({group: group.group_name for group in groups})
    dist.distributed_c10d._abort_process_group()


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


def all_gather_into(group: dist.ProcessGroup, received: Tensor, sent: Tensor) -> dist.Work:
    """Unlike the all-gather of a list, this takes no copy for each rank."""
    return group._allgather_base(received, sent)


def reduce_scatter_into(group: dist.ProcessGroup, received: Tensor, sent: Tensor) -> dist.Work:
    return group._reduce_scatter_base(received, sent, dist.ReduceScatterOptions())


def broadcast_from_first(tensors: list[Tensor], group: dist.ProcessGroup) -> None:
    """DDP's own broadcast of weights and buffers, in its pieces of 250 MiB."""
    if tensors:
        dist._broadcast_coalesced(group, tensors, 250 * 2**20, 0)


def version_of(tensor: Tensor) -> int:
    """Counts the changes in place, except through `data` or under `inference_mode`."""
    return 0 if tensor.is_inference() else tensor._version


def has_gradient_hook(parameter: Tensor) -> bool:
    """Whether `register_hook` or `register_post_accumulate_grad_hook` has put one on it."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def has_optimizer_in_backward(model: DistributedDataParallel) -> bool:
    """Whether `_apply_optimizer_in_backward` has marked a parameter. DDP then registers a hook of its own."""
    named = model.module.named_parameters()
    return any(hasattr(p, "_in_backward_optimizers") for name, p in named if name not in model.parameters_to_ignore)


def backward_pass() -> int:
    """A number for the backward pass that is running, or -1."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return backward_pass() != -1


def has_rebuilt_buckets(model: DistributedDataParallel) -> bool:
    return model._has_rebuilt_buckets


def uses_python_reducer(model: DistributedDataParallel) -> bool:
    return model._use_python_reducer


def ddp_argument_names() -> set[str]:
    return set(inspect.signature(DistributedDataParallel).parameters)


def takes_bucket_list() -> bool:
    """Whether DDP can give each bucket a size of its own. Older versions and the Python reducer cannot."""
    # This runs before `check_torch`, so it must do without the name.
    mode = getattr(torch._dynamo.utils, "get_optimize_ddp_mode", None)
    return "bucket_cap_mb_list" in ddp_argument_names() and mode is not None and mode() != "python_reducer"


def comm_hooks(model: DistributedDataParallel) -> list[Callable | None]:
    """What the model's `register_comm_hook` has been called with."""
    return [hook for hook, _ in model._comm_hooks]


def without_compilation(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside the result of `torch.compile`, or else `model`."""
    return model.get_submodule("_orig_mod") if isinstance(model, torch._dynamo.eval_frame.OptimizedModule) else model


def forward_pre_hooks(model: torch.nn.Module) -> dict:
    return model._forward_pre_hooks


def is_in_join(model: DistributedDataParallel) -> bool:
    return model._join_config.enable


def has_joined(model: DistributedDataParallel) -> bool:
    """Whether this rank has run out of inputs. DDP then calls the hook outside any backward pass."""
    return is_in_join(model) and not is_in_backward()


def averages_over_active_ranks(model: DistributedDataParallel) -> bool:
    return is_in_join(model) and not getattr(model, "_divide_by_initial_world_size", True)
