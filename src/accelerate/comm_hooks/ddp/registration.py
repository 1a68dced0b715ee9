"""Registers hooks with a DDP model in such a way that its copies and pickles hold nothing of ours."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..runtime.torch_internals import comm_hooks, forward_pre_hooks, has_optimizer_in_backward, uses_python_reducer


BucketCallback = Callable[[dist.GradBucket], torch.futures.Future]


class HookSlot:
    """
    The one communication hook that DDP takes, for life. It passes each bucket to `callback`, which may change.

    In a copy or a pickle of the model, from which torch drops any hook, it is `None`.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        # Not a hook's own name, by which torch refuses BF16 on gloo.
        self.__name__ = self.__qualname__ = "accelerate_comm_hook"
        self.empty()

    def empty(self) -> None:
        """Averages exactly from now on."""
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        self.callback: BucketCallback = partial(allreduce_hook, self._group)

    # DDP compares annotations by identity, and takes none.
    def __call__(self, state, bucket):  # type: ignore[no-untyped-def]
        return self.callback(bucket)

    def __reduce__(self) -> tuple:
        return type(None), ()


def has_foreign_hook(model: DistributedDataParallel) -> bool:
    """Whether the script has called the model's `register_comm_hook` itself."""
    return any(hook is not None and not isinstance(hook, HookSlot) for hook in comm_hooks(model))


def slot_of(model: DistributedDataParallel) -> HookSlot:
    """The model's slot, which the first call registers."""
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
    if torch.is_grad_enabled():
        if not model.require_backward_grad_sync:
            raise RuntimeError(
                "With `static_graph=True`, torch's DDP cannot start under `no_sync`, as gradient accumulation does. "
                "Turn `static_graph` off, or pass `GradientAccumulationPlugin(sync_each_batch=True)`."
            )
        stop_watching_forward(model, "static_graph")


class TransientHook:
    """A module's hook of any kind that calls `callback`, and does nothing in a copy or a pickle of the module."""

    def __init__(self, callback: Callable[..., None]) -> None:
        self._callback = torch.compiler.disable(callback)

    def __call__(self, *arguments: object) -> None:
        self._callback(*arguments)

    def __reduce__(self) -> tuple:
        # A tuple's `__init__` takes any arguments and returns `None`. A pickle of it loads without accelerate.
        return getattr, ((), "__init__")


def watch_forward(
    model: DistributedDataParallel, name: str, callback: Callable[[DistributedDataParallel], None]
) -> None:
    """Calls `callback` before each of the model's forward passes, in place of an earlier one of that `name`."""
    forward_pre_hooks(model)[f"comm_hook_{name}"] = TransientHook(lambda model, inputs: callback(model))


def stop_watching_forward(model: DistributedDataParallel, name: str) -> None:
    forward_pre_hooks(model).pop(f"comm_hook_{name}", None)
