"""
Keeps stored pickles of sharded gradients (gradients of which each rank holds only a slice) loadable. Such pickles
refer to `PartialGradient` by its import path, so this module must not move.

No training code uses that class: the gradients that the option `shard_gradients` makes refuse to be pickled.
"""

from collections.abc import Callable

from torch import Tensor

from .runtime.torch_internals import without_subclasses


class PartialGradient(Tensor):
    """
    A sharded gradient that was loaded from a pickle. It holds one rank's slice of the gradient averaged over the
    ranks, and zeros elsewhere.

    It acts as an ordinary tensor, except that any torch function whose name ends in `norm` raises, because the norm of
    one slice would be mistaken for the norm of the whole gradient.
    """

    @classmethod
    def __torch_function__(cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> object:
        if getattr(func, "__name__", "").endswith("norm"):
            raise RuntimeError("This file holds one rank's slice of a sharded gradient, so its norm would be wrong.")
        with without_subclasses():
            return func(*args, **(kwargs or {}))
