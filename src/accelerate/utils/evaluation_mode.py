"""
Lets `Accelerator.prepare_model` prepare the same model for evaluation and for training, in either order.

transformers' Trainer does so when it evaluates before it trains. These helpers keep the model from being wrapped,
compiled or listed twice.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from .dataclasses import DistributedType, TorchDynamoPlugin
from .other import extract_model_from_parallel, has_repeated_blocks, is_repeated_blocks


def _wrapping_levels(model: nn.Module) -> list[nn.Module]:
    """
    Returns a list that starts with `model` and ends with the module inside all its wrappers, such as DDP and
    `torch.compile`.

    Each entry is what `extract_model_from_parallel` leaves of the entry before. One such call may remove several
    wrappers. An unwrapped model gives `[model]`.
    """
    inner = extract_model_from_parallel(model, keep_torch_compile=False)
    return [model] if inner is model else [model, *_wrapping_levels(inner)]


def is_decorated(model: nn.Module, decorator: Callable) -> bool:
    """
    Returns whether `decorator` has wrapped the `forward` of `model`, or of the module inside its wrappers.

    The test goes by the qualified names of the functions that wrap `forward`. A flag on the model would go stale,
    because `unwrap_model` can remove the decorator.
    """

    def is_wrapper(forward: Callable) -> bool:
        return getattr(forward, "__qualname__", "").startswith(f"{decorator.__name__}.")

    return any(is_wrapper(inspect.unwrap(level.forward, stop=is_wrapper)) for level in _wrapping_levels(model))


def add_model(models: list[nn.Module], model: nn.Module, evaluation_mode: bool) -> None:
    """
    Appends `model` to `models`, the accelerator's list of prepared models. Nothing is appended if the same module,
    wrapped or not, is in the list already and was prepared for evaluation earlier.

    A model that is prepared twice for training is listed twice, because checkpoints number their files by position in
    this list. With `evaluation_mode`, the model is marked as having been prepared for evaluation.
    """
    bare = _wrapping_levels(model)[-1]
    if not (hasattr(bare, "_was_evaluated") and any(_wrapping_levels(other)[-1] is bare for other in models)):
        models.append(model)
    if evaluation_mode:
        vars(bare)["_was_evaluated"] = True


def _regions(module: nn.Module) -> Iterator[nn.Module]:
    """
    Yields the parts of `module` to compile one by one, as accelerate's `compile_regions` divides it.

    The parts are each repeated block, such as the layers of a transformer, and each largest submodule that contains no
    repeated blocks. If `module` contains none at all, the only part is `module` itself.
    """
    if not has_repeated_blocks(module):
        yield module
    else:
        for child in module.children():
            yield from [child] if is_repeated_blocks(module) else _regions(child)


def compile_in_place(model: nn.Module, plugin: TorchDynamoPlugin) -> None:
    """
    Compiles `model` for evaluation without wrapping it in another module. `end_evaluation` undoes this.

    `plugin` gives the arguments for `torch.compile`, and says whether to compile repeated blocks one by one. A module
    that is compiled in place already is skipped.

    `torch.compile(model)` would return a wrapper. transformers' Trainer would mistake that wrapper for DDP, and would
    then train the model without DDP.
    """
    for module in _regions(model) if plugin.use_regional_compilation else [model]:
        if module._compiled_call_impl is None:
            # `Module.compile` skips torch's own modules, such as `Sequential`, but Dynamo does trace into a `partial`.
            is_torch_builtin = str(getattr(module.forward, "__module__", None)).startswith("torch.")
            call = partial(module._call_impl) if is_torch_builtin else module._call_impl
            module._compiled_call_impl = torch.compile(call, **plugin.to_kwargs())
            vars(module._compiled_call_impl)["is_for_evaluation"] = True


def end_evaluation(model: nn.Module, models: list[nn.Module], distributed_type: DistributedType) -> None:
    """
    Removes the compilation that `compile_in_place` added for evaluation, before `model` is prepared for training.

    `models` is the accelerator's list of prepared models, to which FSDP and DeepSpeed add their own wrapper. Under
    those two, a model that has so far been prepared only for evaluation is therefore removed from `models`, in place.
    """
    for module in model.modules():
        if hasattr(module._compiled_call_impl, "is_for_evaluation"):
            del module._compiled_call_impl
    is_replaced = distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED)
    if is_replaced and hasattr(model, "_was_evaluated") and not getattr(model, "_is_accelerate_prepared", False):
        models[:] = [other for other in models if _wrapping_levels(other)[-1] is not _wrapping_levels(model)[-1]]
