"""Chooses the subclass of `Handle` that fits a model, and sets up a new handle. A handle owns one model's hook."""

from collections.abc import Callable

from torch import nn

from ..config.table import FEATURES
from ..ddp.handle import DDPHandle
from ..handle import Handle
from ..runtime.lifetime import let_gloo_finish_at_exit
from .registry import process_registry


def handle_classes() -> dict[str, type[Handle]]:
    """Returns the subclass of `Handle` for each kind of parallel training, such as "DDP" and "FSDP2"."""
    added = {parallelism: load() for feature in FEATURES for parallelism, load in feature.handles.items()}
    return {DDPHandle.parallelism: DDPHandle, **added}


def handle_class_for(model: nn.Module) -> type[Handle] | None:
    """
    Returns the subclass of `Handle` that can hook `model`, or `None` if the model is not parallel in a known way.
    """
    # Checked first, so that a DDP job does not spend time on importing FSDP.
    if DDPHandle.accepts(model):
        return DDPHandle
    return next((each for each in handle_classes().values() if each.accepts(model)), None)


def start_handle(handle: Handle, model: nn.Module, install_hook: Callable[[], None]) -> None:
    """
    Records `handle` as the handle of `model`, shows the warnings about its settings, and calls `install_hook`.

    Each feature's `before_hook` is called before `install_hook`, and its `on_attach` afterwards. Every rank must call
    this function.
    """
    let_gloo_finish_at_exit()
    process_registry().add(model, handle)
    handle.notices.warn(*handle.settings.notices)
    for feature in FEATURES:
        if feature.before_hook:
            feature.before_hook(handle)
    install_hook()
    tell_features(handle)


def tell_features(handle: Handle) -> None:
    """
    Calls each feature's `on_attach` with `handle`, so that the feature can apply the handle's settings.

    This runs after the hook is installed, and again if `prepare` gives the handle other settings.
    """
    for feature in FEATURES:
        if feature.on_attach:
            feature.on_attach(handle)
