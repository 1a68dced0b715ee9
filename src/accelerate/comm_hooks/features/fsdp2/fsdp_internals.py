"""Every private part of FSDP2 that the hooks rely on. Look here first when torch changes."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from ....utils.versions import is_torch_version


class Comm(Protocol):
    """A reduce-scatter or an all-gather, as FSDP2 calls it."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor: ...

    def __call__(self, *arguments: Any, **keywords: Any) -> dist.Work | None: ...


def takes_custom_collectives() -> bool:
    return hasattr(FSDPModule, "set_custom_reduce_scatter")


def is_default(comm: Comm) -> bool:
    """Whether nobody has replaced it."""
    return type(comm).__name__ in ("DefaultReduceScatter", "DefaultAllGather")


class ShardedParameter:
    """
    A parameter that FSDP2 manages.

    Attributes:
        shape: Its own, or under tensor parallelism that of this rank's part.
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
        """Known from the first forward pass on."""
        return self._managed.param_dtype or self.dtype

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
        shard_group: The ranks that share them out, if there are any.
        replicate_group: Under HSDP, the ranks that hold the same shard.
    """

    def __init__(self, module: FSDPModule, group: Any) -> None:
        self.module = module
        self._group = group
        self._by_id = {id(managed): ShardedParameter(managed) for managed in group.fsdp_params}
        self.parameters = tuple(self._by_id.values())
        self.device: torch.device = group.device
        self.mesh_size: int = group.mesh_info.mesh.size()
        self.shard_group: dist.ProcessGroup | None = getattr(group.mesh_info, "shard_process_group", None)
        self.replicate_group: dist.ProcessGroup | None = getattr(group.mesh_info, "replicate_process_group", None)

    @property
    def is_alone(self) -> bool:
        """Whether its module has no other group, as FSDP2 demands of one with collectives of its own."""
        return len(_groups_of(self.module)) == 1

    @property
    def comms(self) -> tuple[Comm, Comm]:
        """Its reduce-scatter and its all-gather."""
        return self._group._reduce_scatter_comm, self._group._all_gather_comm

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

    def set_comms(self, reduce_scatter: Any, all_gather: Any) -> None:
        self.module.set_custom_reduce_scatter(reduce_scatter)
        self.module.set_custom_all_gather(all_gather)

    def remove_all_reduce_hook(self) -> None:
        self._group._all_reduce_hook = None

    @property
    def is_partly_resharded(self) -> bool:
        """Whether `reshard_after_forward` is a number, and the next all-gather is among that many ranks."""
        return self._group.is_sharded_post_forward

    def reduced_parameters(self) -> tuple[ShardedParameter, ...]:
        """Those that have a gradient in the reduce-scatter that is calling. FSDP2 tells that to nobody."""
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


def fsdp_modules(model: nn.Module) -> Iterator[FSDPModule]:
    return (module for module in model.modules() if isinstance(module, FSDPModule))


def parameter_groups_of(model: nn.Module) -> list[ParameterGroup]:
    """Modules that were sharded as a list share one."""
    modules = {group: module for module in fsdp_modules(model) for group in _groups_of(module)}
    return [ParameterGroup(module, group) for group, module in modules.items()]


def after_each_backward(module: FSDPModule, callback: Callable[[], None]) -> None:
    """
    Runs `callback`, in place of any earlier one, once FSDP2 has finished a backward pass whose root is `module`.
    Autograd's own callbacks would also run at the end of each reentrant checkpoint.
    """
    state: Any = module._get_fsdp_state()

    def finish() -> None:
        type(state)._root_post_backward_final_callback(state)
        callback()

    state._root_post_backward_final_callback = finish


def forget_after_each_backward(module: FSDPModule) -> None:
    vars(module._get_fsdp_state()).pop("_root_post_backward_final_callback", None)
