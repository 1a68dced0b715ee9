"""Lets `prepare_model` prepare one model for evaluation and for training, in any order, and do nothing twice."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from .dataclasses import DistributedType, TorchDynamoPlugin
from .other import extract_model_from_parallel, has_repeated_blocks, is_repeated_blocks


def _layers(model: nn.Module) -> list[nn.Module]:
    """`model`, and what lies under its wrappers for compilation and parallelism. The bare module comes last."""
    inner = extract_model_from_parallel(model, keep_torch_compile=False)
    return [model] if inner is model else [model, *_layers(inner)]


def is_decorated(model: nn.Module, decorator: Callable) -> bool:
    """Whether `decorator` has wrapped the model's `forward`. Unlike a flag, this follows `unwrap_model`."""

    def is_wrapper(forward: Callable) -> bool:
        return getattr(forward, "__qualname__", "").startswith(f"{decorator.__name__}.")

    return any(is_wrapper(inspect.unwrap(layer.forward, stop=is_wrapper)) for layer in _layers(model))


def add_model(models: list[nn.Module], model: nn.Module, evaluation_mode: bool) -> None:
    """Appends `model`, unless evaluation mode has. Other repeats stay, since checkpoints number their files by it."""
    bare = _layers(model)[-1]
    if not (hasattr(bare, "_was_evaluated") and any(_layers(other)[-1] is bare for other in models)):
        models.append(model)
    if evaluation_mode:
        vars(bare)["_was_evaluated"] = True


def _regions(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that `compile_regions` compiles."""
    if not has_repeated_blocks(module):
        yield module
    else:
        for child in module.children():
            yield from [child] if is_repeated_blocks(module) else _regions(child)


def compile_in_place(model: nn.Module, plugin: TorchDynamoPlugin) -> None:
    """Compiles `model` until `end_evaluation`. Trainer would take a wrapper for DDP, and train on it unwrapped."""
    for module in _regions(model) if plugin.use_regional_compilation else [model]:
        if module._compiled_call_impl is None:
            # `Module.compile` skips torch's own modules, such as `Sequential`. Dynamo does enter a partial.
            is_torchs = str(getattr(module.forward, "__module__", None)).startswith("torch.")
            call = partial(module._call_impl) if is_torchs else module._call_impl
            module._compiled_call_impl = torch.compile(call, **plugin.to_kwargs())
            vars(module._compiled_call_impl)["is_for_evaluation"] = True


def end_evaluation(model: nn.Module, models: list[nn.Module], distributed_type: DistributedType) -> None:
    """Undoes `compile_in_place`. FSDP and DeepSpeed put their own entry in `models`, so the earlier one goes."""
    for module in model.modules():
        if hasattr(module._compiled_call_impl, "is_for_evaluation"):
            del module._compiled_call_impl
    is_replaced = distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED)
    if is_replaced and hasattr(model, "_was_evaluated") and not getattr(model, "_is_accelerate_prepared", False):
        models[:] = [other for other in models if _layers(other)[-1] is not _layers(model)[-1]]
