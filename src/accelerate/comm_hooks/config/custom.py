"""Loads a DDP communication hook that the user wrote."""

import inspect
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name

from .settings import Settings


def load_custom_hook(settings: Settings) -> Callable:
    """
    Returns the user's hook as a function that takes only a gradient bucket.

    `settings.hook` is a function of `(state, bucket)`, or an import path such as `package.module:function`. The
    function is wrapped in `settings.wrapper`, unless that is "no", and `settings.comm_state` is bound as its `state`.
    The wrapper is the user's callable, or "fp16" or "bf16" for torch's wrapper that sends 16 bits. Raises `ValueError`
    if the hook cannot be imported or cannot take two arguments.
    """
    try:
        hook = resolve_name(settings.hook) if isinstance(settings.hook, str) else settings.hook
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"Cannot import the communication hook {settings.name}: {error}. Name a function as "
            "package.module:function, from a module that every rank can import."
        ) from error
    try:
        inspect.signature(hook).bind(None, None)
    except TypeError:
        raise ValueError(f"The communication hook {settings.name} must be a function of (state, bucket).") from None
    if callable(settings.wrapper):
        hook = settings.wrapper(hook)
    elif settings.wrapper != "no":
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        hook = getattr(default_hooks, f"{settings.wrapper}_compress_wrapper")(hook)
    return partial(hook, settings.comm_state)
