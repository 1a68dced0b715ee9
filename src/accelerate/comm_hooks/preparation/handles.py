"""Chooses the class of a model's handle, and starts a new handle."""

from collections.abc import Callable

from torch import nn

from ..config.table import FEATURES
from ..ddp.handle import DDPHandle
from ..handle import Handle
from ..runtime.lifetime import let_gloo_finish_at_exit
from .registry import process_registry


def handle_classes() -> dict[str, type[Handle]]:
    """The subclass of `Handle` for each kind of parallel training, such as "DDP" and "FSDP2"."""
    added = {parallelism: load() for feature in FEATURES for parallelism, load in feature.handles.items()}
    return {DDPHandle.parallelism: DDPHandle, **added}


def handle_class_for(model: nn.Module) -> type[Handle] | None:
    """The subclass of `Handle` that can hook `model`, or `None` if the model is not parallel in any known way."""
    # Checked first, so that a DDP job does not spend time on importing FSDP.
    if DDPHandle.accepts(model):
        return DDPHandle
    return next((each for each in handle_classes().values() if each.accepts(model)), None)


def start_handle(handle: Handle, model: nn.Module, install_hook: Callable[[], None]) -> None:
    """Records a new handle as the handle of `model`, and calls `install_hook`. Every rank must call this function."""
    let_gloo_finish_at_exit()
    process_registry().add(model, handle)
    handle.notices.warn(*handle.settings.notices)
    for feature in FEATURES:
        if feature.before_hook:
            feature.before_hook(handle)
    install_hook()
    tell_features(handle)


def tell_features(handle: Handle) -> None:
    """Lets each feature act on the handle's settings. Called again if `prepare` gives the handle other settings."""
    for feature in FEATURES:
        if feature.on_attach:
            feature.on_attach(handle)
