"""Holds every use of FSDP2's private names. Look here first when a new version of torch breaks the feature."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from ....utils.versions import is_torch_version


_DEFAULT_COMMS = ("DefaultReduceScatter", "DefaultAllGather", "DefaultAllReduce")


class Comm(Protocol):
    """The interface of a collective that FSDP2 calls: it allocates its buffers, and is then called to run."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor: ...

    def __call__(self, *arguments: Any, **keywords: Any) -> dist.Work | None: ...


def takes_custom_collectives() -> bool:
    """
    Returns whether the installed torch lets its user replace FSDP2's reduce-scatter and all-gather, as 2.9 and later
    do.

    The answer is also yes for a later torch that has lost `set_custom_reduce_scatter`, so that the start-up check of
    FSDP2's private names reports the change.
    """
    return hasattr(FSDPModule, "set_custom_reduce_scatter") or is_torch_version(">=", "2.9")


def takes_custom_all_reduce() -> bool:
    """
    Returns whether the installed torch lets its user replace HSDP's all-reduce between replicas, as 2.16 and later do.
    """
    return hasattr(FSDPModule, "set_custom_all_reduce")


def read_fsdp_names(model: nn.Module) -> None:
    """
    Reads the private names of FSDP2 that this package relies on, in torch's classes and in `model`, so that a name
    that the installed torch lacks raises `AttributeError` at start-up. The caller turns that error into a clear
    message.

    Every property of the wrapper classes `ParameterGroup` and `ShardedParameter` is read too, so a new property needs
    no entry here.
    """
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives

    attrgetter("set_custom_reduce_scatter", "set_custom_all_gather", "set_all_reduce_hook")(FSDPModule)
    attrgetter(*(_DEFAULT_COMMS if takes_custom_all_reduce() else _DEFAULT_COMMS[:2]))(_fsdp_collectives)
    if "fsdp_params" not in inspect.signature(_fsdp_collectives.foreach_reduce).parameters:
        raise AttributeError("`foreach_reduce` has no argument `fsdp_params`")
    for group in parameter_groups_of(model):
        attrgetter("_root_post_backward_final_callback", "_state_ctx", "_is_root")(group.module._get_fsdp_state())
        for each in (group, *group.parameters):
            attrgetter(*(name for name, member in vars(type(each)).items() if isinstance(member, property)))(each)


def is_default(comm: Comm) -> bool:
    """
    Returns whether `comm` is one of FSDP2's default collectives, and not a custom one that has been set in its place.
    """
    return type(comm).__name__ in _DEFAULT_COMMS


class ShardedParameter:
    """
    Describes one parameter that FSDP2 manages. It wraps torch's private `FSDPParam`.

    Attributes:
        shape: The shape before FSDP2's sharding. Under tensor parallelism, that is the shape of this rank's slice.
        shard_shape: The shape of each rank's shard, including the padding that makes all shards the same size.
        places: Each module that holds the parameter, with the parameter's name there. A tied parameter has several.
    """

    def __init__(self, managed: Any) -> None:
        self._managed = managed
        self.shape: tuple[int, ...] = tuple(managed._orig_size)
        self.shard_shape: tuple[int, ...] = tuple(managed.padded_sharded_param_size)
        self.is_tensor_parallel: bool = managed.is_dtensor
        info = managed._module_info
        self.places: list[tuple[nn.Module, str]] = [
            (info.module, info.param_name),
            *zip(info.shared_modules, info.shared_param_names),
        ]

    @property
    def requires_grad(self) -> bool:
        return self._managed.sharded_param.requires_grad

    @property
    def dtype(self) -> torch.dtype:
        return self._managed.sharded_param.dtype

    @property
    def gathered_dtype(self) -> torch.dtype:
        """
        The dtype in which the parameter is all-gathered: the mixed precision policy's, or else the parameter's own.

        FSDP2 sets the policy's dtype only in the first forward pass. Before that, this is the parameter's own dtype.
        """
        is_pending = "param_dtype" in type(self._managed).__annotations__ and not hasattr(self._managed, "param_dtype")
        return self.dtype if is_pending else self._managed.param_dtype or self.dtype

    @property
    def gradient_dtype(self) -> torch.dtype:
        """
        The dtype in which the parameter's gradient reaches FSDP2's reduce-scatter, unless another gradient of the same
        `fully_shard` call has a wider dtype.
        """
        policy = self._managed.mp_policy
        # Before torch 2.15, the default was the type that the model computes in.
        default = self._managed.sharded_param.grad_dtype if is_torch_version(">=", "2.15") else None
        return policy.reduce_dtype or default or policy.param_dtype or self.dtype

    @property
    def gathers_itself(self) -> bool:
        """Whether the parameter is a tensor subclass that decides what FSDP2 gathers for it, as torchao's do."""
        return hasattr(self._managed._sharded_local_tensor, "fsdp_pre_all_gather")


class ParameterGroup:
    """
    The parameters that FSDP2 gathers and reduces together, which are those of one call of `fully_shard`.

    It wraps torch's private `FSDPParamGroup`, and has nothing to do with an optimizer's parameter groups.

    Attributes:
        shard_group: The process group that the parameters are sharded over, or `None` if that is a single rank.
        replicate_group: Under HSDP, the process group of the ranks that hold the same shard. It is `None` if there is
            only one replica.
    """

    def __init__(self, module: FSDPModule, group: Any) -> None:
        self.module = module
        self._group = group
        self._by_id = {id(managed): ShardedParameter(managed) for managed in group.fsdp_params}
        self.parameters = tuple(self._by_id.values())
        mesh = group.mesh_info
        is_sharded = mesh.shard_mesh_dim is not None and mesh.shard_process_group.size() > 1
        is_replicated = mesh.replicate_mesh_dim is not None and mesh.replicate_process_group.size() > 1
        self.shard_group: dist.ProcessGroup | None = mesh.shard_process_group if is_sharded else None
        self.replicate_group: dist.ProcessGroup | None = mesh.replicate_process_group if is_replicated else None

    @property
    def takes_all_reduce(self) -> bool:
        """
        Whether these FSDP2 parameters have an all-reduce between HSDP's replicas, and the installed torch lets this
        package replace that all-reduce.
        """
        return self.replicate_group is not None and takes_custom_all_reduce()

    @property
    def is_only_group_of_module(self) -> bool:
        """
        Whether this is the only FSDP2 parameter group of its module. A module whose parameters lie on several device
        meshes has several groups, and FSDP2 accepts no custom collectives for such a module.
        """
        return len(_groups_of(self.module)) == 1

    @property
    def comms(self) -> list[Comm]:
        """
        The collectives that FSDP2 calls at present for these parameters, in this order: the reduce-scatter, the
        all-gather and, if there is one that torch lets this package replace, HSDP's all-reduce between replicas.
        """
        between_replicas = [self._group._all_reduce_comm] if self.takes_all_reduce else []
        return [self._group._reduce_scatter_comm, self._group._all_gather_comm, *between_replicas]

    @property
    def divide_factor(self) -> float:
        return self._group.gradient_divide_factor

    @property
    def runs_all_reduce(self) -> bool:
        """Whether HSDP's all-reduce follows the reduce-scatter. `set_requires_all_reduce(False)` makes this false."""
        return self._group.all_reduce_grads

    @property
    def all_reduce_hook(self) -> Callable | None:
        return self._group._all_reduce_hook

    def set_comms(self, reduce_scatter: Any, all_gather: Any, all_reduce: Any = None) -> None:
        self.module.set_custom_reduce_scatter(reduce_scatter)
        self.module.set_custom_all_gather(all_gather)
        if all_reduce is not None:
            self.module.set_custom_all_reduce(all_reduce)  # type: ignore[attr-defined]

    def remove_all_reduce_hook(self) -> None:
        self._group._all_reduce_hook = None

    @property
    def training_state(self) -> str:
        """
        The name of FSDP2's `TrainingState` for these parameters, which says what phase of a pass they are in.

        It is "FORWARD" while the weights are gathered for a forward pass, and "PRE_BACKWARD" while they are gathered
        for a backward pass. That also holds when they are prefetched.
        """
        return self._group._training_state.name

    @property
    def is_partly_resharded(self) -> bool:
        """
        Whether the weights are sharded over fewer ranks at present, because `reshard_after_forward` is a number.

        The next all-gather is then among only that many ranks.
        """
        return self._group.is_sharded_post_forward

    def reduced_parameters(self) -> tuple[ShardedParameter, ...]:
        """
        Returns the parameters whose gradients are in the reduce-scatter or all-reduce that FSDP2 is running, in their
        order in the flat input.

        It must be called from within that reduction. FSDP2 leaves out frozen and unused parameters, and passes a
        custom collective only the flat tensor. The list exists only as an argument of FSDP2's `foreach_reduce`, so
        this method walks the call stack to read it there.
        """
        frame = sys._getframe()
        while frame.f_code.co_name != "foreach_reduce":
            if frame.f_back is None:
                raise RuntimeError(f"Hooks do not know the FSDP2 of torch {torch.__version__}. Set no hook.")
            frame = frame.f_back
        return tuple(self._by_id[id(managed)] for managed in frame.f_locals["fsdp_params"])


def _groups_of(module: FSDPModule) -> list[Any]:
    """
    Returns FSDP2's private `FSDPParamGroup` objects of `module`, as a list. Older versions of torch keep at most one
    for each module, and newer ones may keep several.
    """
    state: Any = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def is_root(module: Any) -> bool:
    """
    Returns whether `module` is an outermost FSDP2 module, which no other FSDP2 module calls.

    FSDP2 finds that out in the first forward pass. Until then, the result is true for every module.
    """
    return module._get_fsdp_state()._is_root is not False


def fsdp_modules(model: nn.Module) -> Iterator[FSDPModule]:
    return (module for module in model.modules() if isinstance(module, FSDPModule))


def parameter_groups_of(model: nn.Module) -> list[ParameterGroup]:
    """
    Returns each FSDP2 parameter group in `model` once. A group is a set of parameters that FSDP2 gathers and reduces
    together. Modules that were passed to `fully_shard` as one list share a group.
    """
    modules = {group: module for module in fsdp_modules(model) for group in _groups_of(module)}
    return [ParameterGroup(module, group) for group, module in modules.items()]


def after_each_backward(module: FSDPModule, callback: Callable[[], None]) -> None:
    """
    Arranges for `callback` to run whenever FSDP2 has finished a backward pass whose root is `module`.

    The callback replaces any that an earlier call has set. It is attached to FSDP2's own final callback, because one
    queued with autograd would also run at the end of each reentrant activation checkpoint.
    """
    state: Any = module._get_fsdp_state()

    def finish(method: Callable, is_manual: bool, **keywords: object) -> None:
        method(state, **keywords)
        if is_manual == getattr(state._state_ctx, "manual_backward_finalization", False):
            callback()

    state._root_post_backward_final_callback = partial(finish, type(state)._root_post_backward_final_callback, False)
    # A script may choose to end the backward pass itself, with `finalize_backward`. Some reduce-scatters then run only
    # in that method, so the callback must follow it instead.
    if hasattr(state, "finalize_backward"):
        state.finalize_backward = partial(finish, type(state).finalize_backward, True)


def forget_after_each_backward(module: FSDPModule) -> None:
    """
    Undoes `after_each_backward` on `module`, so that no callback of this package runs any more when FSDP2 finishes a
    backward pass. It does nothing if no callback was set.
    """
    for name in ("_root_post_backward_final_callback", "finalize_backward"):
        vars(module._get_fsdp_state()).pop(name, None)
