"""Hands a hook to DDP in the form that it demands, and makes copies of the model say that they lack it."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .torch_internals import forward_pre_hooks


class _Registered:
    def __init__(self, hook: Callable, name: str, model: Any) -> None:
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
    """Copying or unpickling the model calls this with the copy's hooks. torch has dropped ours by then."""
    pre_hooks["comm_hook_dropped"] = partial(_warn_if_trained, name, [])


def _warn_if_trained(name: str, warned: list[bool], model: torch.nn.Module, inputs: Any) -> None:
    if not warned and model.training and torch.is_grad_enabled() and any(p.requires_grad for p in model.parameters()):
        warned.append(True)
        warnings.warn(
            f"This copy of a prepared model trains without the {name} communication hook, which torch does not copy. "
            "To keep it, copy `accelerator.unwrap_model(model)` and prepare the copy.",
            stacklevel=2,
        )


def _refuse_unsynchronised_start(model: Any, inputs: Any) -> None:
    if torch.is_grad_enabled():
        if not model.require_backward_grad_sync:
            raise RuntimeError(
                "With `static_graph=True`, torch's DDP cannot start under `no_sync`, as gradient accumulation does. "
                "Turn `static_graph` off, or pass `GradientAccumulationPlugin(sync_each_batch=True)`."
            )
        del forward_pre_hooks(model)["comm_hook_static_graph"]


def register(model: Any, hook: Callable, name: str) -> None:
    """`hook` takes a bucket and returns a future."""
    model.register_comm_hook(None, _Registered(hook, name, model))
    if model.static_graph:
        forward_pre_hooks(model)["comm_hook_static_graph"] = _refuse_unsynchronised_start
