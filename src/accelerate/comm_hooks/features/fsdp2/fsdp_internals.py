"""Every private part of FSDP2 that the hooks rely on. Look here first when torch changes."""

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
    """A collective, as FSDP2 calls it."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor: ...

    def __call__(self, *arguments: Any, **keywords: Any) -> dist.Work | None: ...


def takes_custom_collectives() -> bool:
    """Whether this torch is new enough. If a later one lacks the method, `read_fsdp_names` finds that."""
    return hasattr(FSDPModule, "set_custom_reduce_scatter") or is_torch_version(">=", "2.9")


def takes_custom_all_reduce() -> bool:
    return hasattr(FSDPModule, "set_custom_all_reduce")


def read_fsdp_names(model: nn.Module) -> None:
    """Reads each private name that this file needs, for `check_torch`. It finds the classes' properties by itself."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives

    attrgetter("set_custom_reduce_scatter", "set_custom_all_gather", "set_all_reduce_hook")(FSDPModule)
    attrgetter(*_DEFAULT_COMMS[: 2 + takes_custom_all_reduce()])(_fsdp_collectives)
    if "fsdp_params" not in inspect.signature(_fsdp_collectives.foreach_reduce).parameters:
        raise AttributeError("`foreach_reduce` has no argument `fsdp_params`")
    for group in parameter_groups_of(model):
        attrgetter("_root_post_backward_final_callback", "_state_ctx", "_is_root")(group.module._get_fsdp_state())
        for each in (group, *group.parameters):
            attrgetter(*(name for name, member in vars(type(each)).items() if isinstance(member, property)))(each)


def is_default(comm: Comm) -> bool:
    """Whether `comm` is FSDP2's own."""
    return type(comm).__name__ in _DEFAULT_COMMS


class ShardedParameter:
    """
    A parameter that FSDP2 manages.

    Attributes:
        shape: Its own, or under tensor parallelism that of this rank's slice.
        shard_shape: That of each rank's shard, with the padding that makes them equal.
        places: Each module that holds it, with its name there.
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
        """The type in which it is all-gathered. Until the first forward pass, FSDP2 only declares the attribute."""
        is_pending = "param_dtype" in type(self._managed).__annotations__ and not hasattr(self._managed, "param_dtype")
        return self.dtype if is_pending else self._managed.param_dtype or self.dtype

    @property
    def gradient_dtype(self) -> torch.dtype:
        """The type in which its gradient reaches the reduce-scatter, unless another in its group has a wider one."""
        policy = self._managed.mp_policy
        # Before torch 2.15, the default was the type that the model computes in.
        default = self._managed.sharded_param.grad_dtype if is_torch_version(">=", "2.15") else None
        return policy.reduce_dtype or default or policy.param_dtype or self.dtype

    @property
    def gathers_itself(self) -> bool:
        """Whether it is of a tensor subclass that chooses what is gathered, as torchao's are."""
        return hasattr(self._managed._sharded_local_tensor, "fsdp_pre_all_gather")


class ParameterGroup:
    """
    The parameters that FSDP2 gathers and reduces together: those of one call of `fully_shard`.

    Attributes:
        shard_group: The ranks that they are sharded over, if there are several.
        replicate_group: Under HSDP, the ranks that hold the same shard, if there are several.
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
        """Whether it has an all-reduce between replicas, and torch lets that be replaced."""
        return self.replicate_group is not None and takes_custom_all_reduce()

    @property
    def is_alone(self) -> bool:
        """Whether its module has no other group, as FSDP2 demands of one with collectives of its own."""
        return len(_groups_of(self.module)) == 1

    @property
    def comms(self) -> list[Comm]:
        """Its reduce-scatter, its all-gather, and its all-reduce if it `takes_all_reduce`."""
        between_replicas = [self._group._all_reduce_comm] if self.takes_all_reduce else []
        return [self._group._reduce_scatter_comm, self._group._all_gather_comm, *between_replicas]

    @property
    def divide_factor(self) -> float:
        return self._group.gradient_divide_factor

    @property
    def all_reduces(self) -> bool:
        """Whether HSDP's all-reduce follows the reduce-scatter."""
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
        """`FORWARD` or `PRE_BACKWARD` while it gathers for that pass, also ahead of time."""
        return self._group._training_state.name

    @property
    def is_partly_resharded(self) -> bool:
        """Whether `reshard_after_forward` is a number, and the next all-gather is among that many ranks."""
        return self._group.is_sharded_post_forward

    def reduced_parameters(self) -> tuple[ShardedParameter, ...]:
        """The parameters in the running reduction, in order. FSDP2 passes none, so this reads its frame."""
        frame = sys._getframe()
        while frame.f_code.co_name != "foreach_reduce":
            if frame.f_back is None:
                raise RuntimeError(f"Hooks do not know the FSDP2 of torch {torch.__version__}. Set no hook.")
            frame = frame.f_back
        return tuple(self._by_id[id(managed)] for managed in frame.f_locals["fsdp_params"])


def _groups_of(module: FSDPModule) -> list[Any]:
    state: Any = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def is_root(module: Any) -> bool:
    """Whether no other FSDP2 module calls it. Before the first forward pass, that is true of all."""
    return module._get_fsdp_state()._is_root is not False


def fsdp_modules(model: nn.Module) -> Iterator[FSDPModule]:
    return (module for module in model.modules() if isinstance(module, FSDPModule))


def parameter_groups_of(model: nn.Module) -> list[ParameterGroup]:
    """All parameter groups in `model`. Modules that were sharded as a list have one in common."""
    modules = {group: module for module in fsdp_modules(model) for group in _groups_of(module)}
    return [ParameterGroup(module, group) for group, module in modules.items()]


def after_each_backward(module: FSDPModule, callback: Callable[[], None]) -> None:
    """
    Runs `callback`, in place of any earlier one, once FSDP2 has finished a backward pass whose root is `module`.
    Autograd's own callbacks would also run at the end of each reentrant checkpoint.
    """
    state: Any = module._get_fsdp_state()

    def finish(method: Callable, is_manual: bool, **keywords: object) -> None:
        method(state, **keywords)
        if is_manual == getattr(state._state_ctx, "manual_backward_finalization", False):
            callback()

    state._root_post_backward_final_callback = partial(finish, type(state)._root_post_backward_final_callback, False)
    # A script may choose to end the pass itself. Some reduce-scatters then run only in this method.
    if hasattr(state, "finalize_backward"):
        state.finalize_backward = partial(finish, type(state).finalize_backward, True)


def forget_after_each_backward(module: FSDPModule) -> None:
    for name in ("_root_post_backward_final_callback", "finalize_backward"):
        vars(module._get_fsdp_state()).pop(name, None)
