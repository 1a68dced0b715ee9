"""
Chooses the subclass of `Handle` that fits a model, and sets up a new handle.

A `Handle` is the object that manages one model's communication hook.
"""

from collections.abc import Callable

from torch import nn

from ..config.table import FEATURES
from ..ddp.handle import DDPHandle
from ..handle import Handle
from ..runtime.lifetime import let_gloo_finish_at_exit
from .registry import process_registry


def handle_classes() -> dict[str, type[Handle]]:
    """
    Returns `{kind of parallel training: subclass of Handle}`, with keys such as "DDP" and "FSDP2".

    A `Handle` is the object that manages one model's communication hook.
    """
    added = {parallelism: load() for feature in FEATURES for parallelism, load in feature.handles.items()}
    return {DDPHandle.parallelism: DDPHandle, **added}


def handle_class_for(model: nn.Module) -> type[Handle] | None:
    """
    Returns the subclass of `Handle` that can install and manage a communication hook on `model`.

    Returns `None` if `model` uses no kind of parallel training that supports hooks, such as DDP or FSDP2.
    """
    # Checked first, so that a DDP job does not spend time on importing FSDP.
    if DDPHandle.accepts(model):
        return DDPHandle
    return next((each for each in handle_classes().values() if each.accepts(model)), None)


def start_handle(handle: Handle, model: nn.Module, install_hook: Callable[[], None]) -> None:
    """
    Records `handle` as the object that manages the communication hook of `model`, and calls `install_hook`.

    First it shows the warnings about settings that have no effect. Optional features, such as the stall watchdog, get
    their `before_hook` callback before `install_hook`, and their `on_attach` callback afterwards. Every rank must call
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
    Calls the `on_attach` callback of each optional feature that has one, such as the communication report.

    The callback gets `handle`, the object that manages one model's communication hook, and starts the feature if the
    handle's settings ask for it. This runs after the hook is installed, and again if `Accelerator.prepare` gives the
    handle other settings.
    """
    for feature in FEATURES:
        if feature.on_attach:
            feature.on_attach(handle)
