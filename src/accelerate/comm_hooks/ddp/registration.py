"""Registers hooks on a DDP model in such a way that copies and pickles of the model do not refer to this package."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..runtime.torch_internals import comm_hooks, forward_pre_hooks, has_optimizer_in_backward, uses_python_reducer


BucketCallback = Callable[[dist.GradBucket], torch.futures.Future]


class HookSlot:
    """
    The communication hook that is registered with DDP. It forwards each bucket to `callback`, which can be replaced.

    DDP accepts only one hook, and cannot remove it. So this object is registered once, and a hook is changed or taken
    off by replacing `callback`. At first, `callback` is an uncompressed all-reduce over `group`.

    A copy or a pickle of the model has `None` in place of this object. torch does not run the hook in such a copy
    anyway.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        # DDP requires a hook to have a name. The name is neutral, because torch goes by the name to refuse its bf16
        # hook on gloo.
        self.__name__ = self.__qualname__ = "accelerate_comm_hook"
        self.empty()

    def empty(self) -> None:
        """Takes the current hook off, by setting `callback` to torch's uncompressed `allreduce_hook`."""
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        self.callback: BucketCallback = partial(allreduce_hook, self._group)

    # DDP rejects a hook whose annotations are not exactly the types that it expects, but accepts a hook without
    # annotations.
    def __call__(self, state, bucket):  # type: ignore[no-untyped-def]
        return self.callback(bucket)

    def __reduce__(self) -> tuple:
        return type(None), ()


def has_foreign_hook(model: DistributedDataParallel) -> bool:
    """Returns whether the script has registered a communication hook itself, through DDP's `register_comm_hook`."""
    return any(hook is not None and not isinstance(hook, HookSlot) for hook in comm_hooks(model))


def slot_of(model: DistributedDataParallel) -> HookSlot:
    """
    Returns the model's `HookSlot`, the one communication hook that this package registers with DDP. Setting the slot's
    `callback` sets or replaces the function that gets the buckets. The first call registers the slot.

    Raises `ValueError` if the model cannot take a communication hook, for example because it has another hook already.
    """
    if uses_python_reducer(model):
        raise ValueError(
            "Communication hooks and sharded gradients do not work in Dynamo's `python_reducer` mode, which drops "
            "their result. Leave `torch._dynamo.config.optimize_ddp` at its default, or set no hook."
        )
    if has_optimizer_in_backward(model):
        raise ValueError(
            "torch's `_apply_optimizer_in_backward` takes the one communication hook that DDP has, so it cannot go "
            "with another hook, local steps or a sharded optimizer. Step an ordinary optimizer after the backward "
            "pass, or turn those settings off."
        )
    if has_foreign_hook(model):
        raise ValueError(
            "This model has a communication hook already, and DDP takes only one. Remove the script's call of "
            "`register_comm_hook`, or set no other hook."
        )
    slot = next((hook for hook in comm_hooks(model) if isinstance(hook, HookSlot)), None)
    if slot is None:
        model.register_comm_hook(None, slot := HookSlot(model.process_group))
        if model.static_graph:
            watch_forward(model, "static_graph", _refuse_unsynchronised_start)
    return slot


def _refuse_unsynchronised_start(model: DistributedDataParallel) -> None:
    """
    Raises `RuntimeError` if the first training forward pass of a `static_graph` model runs under `no_sync`, which DDP
    cannot handle.

    This is a forward pre-hook. It removes itself once a training pass has started outside `no_sync`.
    """
    if torch.is_grad_enabled():
        if not model.require_backward_grad_sync:
            raise RuntimeError(
                "With `static_graph=True`, torch's DDP cannot start under `no_sync`, as gradient accumulation does. "
                "Turn `static_graph` off, or pass `GradientAccumulationPlugin(sync_each_batch=True)`."
            )
        stop_watching_forward(model, "static_graph")


class TransientHook:
    """
    Wraps `callback` for use as a module hook, such as a forward hook, that must not survive copying or pickling.

    In a copy or a pickle of the module, the hook is a built-in function that does nothing. `torch.compile` does not
    trace the callback.
    """

    def __init__(self, callback: Callable[..., None]) -> None:
        self._callback = torch.compiler.disable(callback)

    def __call__(self, *arguments: object) -> None:
        self._callback(*arguments)

    def __reduce__(self) -> tuple:
        # The copy becomes `().__init__`, which takes any arguments and returns `None`. A pickle of that loads even
        # without accelerate.
        return getattr, ((), "__init__")


def watch_forward(
    model: DistributedDataParallel, name: str, callback: Callable[[DistributedDataParallel], None]
) -> None:
    """
    Calls `callback(model)` before each forward pass of `model`. Replaces any callback that this function has
    registered on `model` under the same `name`. Copies and pickles of the model do not call the callback.
    """
    forward_pre_hooks(model)[f"comm_hook_{name}"] = TransientHook(lambda model, inputs: callback(model))


def stop_watching_forward(model: DistributedDataParallel, name: str) -> None:
    """Removes the callback that `watch_forward` has registered under `name`, if there is one."""
    forward_pre_hooks(model).pop(f"comm_hook_{name}", None)
