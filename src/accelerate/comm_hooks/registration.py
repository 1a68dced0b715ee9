"""Hands a hook to DDP in the form that it demands, and makes copies of the model say that they lack it."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .attachment import Attachment
from .custom import load_custom_hook
from .lifetime import close_with
from .registry import REPLICAS
from .settings import Settings
from .torch_internals import forward_pre_hooks, uses_python_reducer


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


def _register(model: Any, hook: Callable, name: str) -> None:
    """`hook` takes a bucket and returns a future."""
    model.register_comm_hook(None, _Registered(hook, name, model))
    if model.static_graph:
        forward_pre_hooks(model)["comm_hook_static_graph"] = _refuse_unsynchronised_start


def register_hook(model: Any, settings: Settings) -> None:
    if not settings.has_hook:
        return
    if settings.built_in is None:
        _refuse_python_reducer(model)
        _register(model, load_custom_hook(settings), settings.name)
    elif model.process_group.size() > 1:
        attach(model, settings)


def attach(model: Any, settings: Settings) -> Attachment:
    _refuse_python_reducer(model)
    if getattr(model, "skip_all_reduce_unused_params", False):
        raise ValueError("A communication hook needs every bucket. Turn `skip_all_reduce_unused_params` off.")
    attachment = Attachment(model, settings)
    close_with(model, attachment.close)
    _register(model, attachment, settings.name)
    REPLICAS[model] = attachment
    return attachment


def _refuse_python_reducer(model: Any) -> None:
    if uses_python_reducer(model):
        raise ValueError(
            "Communication hooks and sharded gradients do not work in Dynamo's `python_reducer` mode, which drops "
            "their result. Leave `torch._dynamo.config.optimize_ddp` at its default, or set no hook."
        )
