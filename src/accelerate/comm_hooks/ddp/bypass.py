"""Warns if a model is trained without its communication hook running, as when a script calls the unwrapped module."""

import warnings
import weakref
from collections.abc import Callable, Collection

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ..runtime.torch_internals import version_of


class BypassWatch:
    """
    Wraps a communication hook, and warns once if an optimizer steps on gradients that never went through the hook.

    DDP calls this object in place of `hook`, so it can count the buckets. Register it with `listen_to_steps`, so that
    it can check after each optimizer step that the count has grown.

    Args:
        name: The hook's name, for the warning.
        parameters: The parameters that DDP averages. Optimizers of other parameters are ignored.
        warns: Whether this rank is the one that shows warnings.

    Attributes:
        is_silent: Set this to turn the warning off, if steps without averaging are intended.
    """

    def __init__(self, name: str, hook: Callable, parameters: Collection[Tensor], warns: bool) -> None:
        self._name = name
        self._hook = hook
        self._parameters = parameters
        self._buckets = 0
        # For each optimizer, the value of `_buckets` at the optimizer's last step.
        self._seen: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        # For each optimizer, a weak reference to the first gradient of its last step, and that gradient's version.
        self._last_gradients: weakref.WeakKeyDictionary[Optimizer, tuple[Callable, int]] = weakref.WeakKeyDictionary()
        self.is_silent = not warns

    def __call__(self, bucket: dist.GradBucket) -> torch.futures.Future:
        self._buckets += 1
        return self._hook(bucket)

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        return

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """
        Warns if `optimizer` has stepped on new, nonzero gradients of the DDP model, although the communication hook
        has not run since that optimizer's previous step.

        Called after each optimizer step, with the optimizer's `parameters`. Warns at most once, and not at all if
        `is_silent` is set.
        """
        before, self._seen[optimizer] = self._seen.get(optimizer, 0), self._buckets
        gradients = (p.grad for p in parameters if p in self._parameters and p.grad is not None)
        if self.is_silent or (first := next(gradients, None)) is None:
            return
        # A second step on the same gradients, or a subclass's call of its parent's `step`, needs no new averaging.
        reference, version = self._last_gradients.get(optimizer, (lambda: None, 0))
        self._last_gradients[optimizer] = (weakref.ref(first), version_of(first))
        if before != self._buckets or (reference() is first and version == version_of(first)):
            return
        # Zero gradients get no warning, because `torch.distributed.checkpoint` steps on zeros to make an optimizer
        # create its state. A tensor subclass is not inspected, because it may hold only a part of the values.
        if any(type(gradient) is Tensor and gradient.to_dense().any() for gradient in (first, *gradients)):
            self.is_silent = True
            warnings.warn(
                f"An optimizer has stepped, but the DDP communication hook {self._name} has not run, and DDP has not "
                "averaged these gradients. Call the model that `prepare` returned, not the unwrapped one, and run the "
                "last backward before a step outside `no_sync`.",
                stacklevel=2,
            )
