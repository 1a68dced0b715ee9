"""
Registers a hook with DDP in the form that it demands, and makes copies of the model say that they lack it.

Pickled models name this module's functions, so neither it nor they may move or be renamed.
"""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.parallel import DistributedDataParallel

from .runtime.torch_internals import forward_pre_hooks


class _Registered:
    """Adapts a hook to DDP's signature. A copy or a pickle of the model drops it, and warns if it is trained."""

    def __init__(self, hook: Callable, name: str, model: DistributedDataParallel) -> None:
        self._hook = hook
        self._name = name
        self._pre_hooks = forward_pre_hooks(model)
        # Not the hook's own name, by which torch refuses BF16 on gloo.
        self.__name__ = self.__qualname__ = f"accelerate_{name}"

    # DDP compares annotations by identity, and takes none.
    def __call__(self, state, bucket):  # type: ignore[no-untyped-def]
        return self._hook(bucket)

    def __reduce__(self) -> tuple:
        return _mark_copy, (self._pre_hooks, self._name)


def _mark_copy(pre_hooks: dict, name: str) -> None:
    """Adds the warning to the forward hooks of a copied or unpickled model, from which torch has dropped ours."""
    pre_hooks["comm_hook_dropped"] = partial(_warn_if_trained, name, [])


def _warn_if_trained(name: str, warned: list[bool], model: torch.nn.Module, inputs: tuple) -> None:
    if not warned and model.training and torch.is_grad_enabled() and any(p.requires_grad for p in model.parameters()):
        warned.append(True)
        warnings.warn(
            f"This copy of a prepared model trains without the {name} communication hook, which torch does not copy. "
            "To keep it, copy `accelerator.unwrap_model(model)` and prepare the copy.",
            stacklevel=2,
        )


def _refuse_unsynchronised_start(model: DistributedDataParallel, inputs: tuple) -> None:
    if torch.is_grad_enabled():
        if not model.require_backward_grad_sync:
            raise RuntimeError(
                "With `static_graph=True`, torch's DDP cannot start under `no_sync`, as gradient accumulation does. "
                "Turn `static_graph` off, or pass `GradientAccumulationPlugin(sync_each_batch=True)`."
            )
        del forward_pre_hooks(model)["comm_hook_static_graph"]


class _ForwardWatch:
    """A forward pre-hook that a copy or a pickle of the model drops."""

    def __init__(self, callback: Callable[[DistributedDataParallel], None]) -> None:
        self._callback = torch.compiler.disable(callback)

    def __call__(self, model: DistributedDataParallel, inputs: tuple) -> None:
        self._callback(model)

    def __reduce__(self) -> tuple:
        return partial, (_ignore,)


def _ignore(model: torch.nn.Module, inputs: tuple) -> None:
    return


def watch_forward(model: DistributedDataParallel, callback: Callable[[DistributedDataParallel], None]) -> None:
    """Calls `callback` before each of the model's forward passes."""
    forward_pre_hooks(model)["comm_hook_watch"] = _ForwardWatch(callback)


def register_with_ddp(model: DistributedDataParallel, hook: Callable, name: str) -> None:
    """Makes `hook`, which takes a bucket and returns a future, the model's communication hook."""
    model.register_comm_hook(None, _Registered(hook, name, model))
    if model.static_graph:
        forward_pre_hooks(model)["comm_hook_static_graph"] = _refuse_unsynchronised_start
