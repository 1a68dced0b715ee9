"""The class that older pickles of sharded gradients name. Today's refuse to be pickled."""

from collections.abc import Callable

from torch import Tensor

from .runtime.torch_internals import without_subclasses


class PartialGradient(Tensor):
    """A stored gradient: one rank's slice of the average, and zeros elsewhere."""

    @classmethod
    def __torch_function__(cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> object:
        if getattr(func, "__name__", "").endswith("norm"):
            raise RuntimeError("This file holds one rank's slice of a sharded gradient, so its norm would be wrong.")
        with without_subclasses():
            return func(*args, **(kwargs or {}))
