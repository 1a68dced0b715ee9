"""Puts the chosen hook on a DDP model."""

import weakref
from collections.abc import Callable

from torch.nn.parallel import DistributedDataParallel

from ...config.settings import Settings
from ...reducers.custom import load_custom_hook
from ...registration import register_with_ddp
from ...runtime.lifetime import close_with
from ...runtime.torch_internals import uses_python_reducer
from .bypass import BypassWatch
from .models import PreparedModels
from .observer import DDPObserver
from .strategy import DDPStrategy


def install_hook(model: DistributedDataParallel, settings: Settings, models: PreparedModels) -> None:
    """Registers the hook that `settings` name, if any. Every rank of the model must call it."""
    if not settings.has_hook:
        return
    if settings.built_in is None:
        _refuse_python_reducer(model)
        _register(model, load_custom_hook(settings), settings, models)
    elif model.process_group.size() > 1:
        install_strategy(model, settings, models)


def install_strategy(model: DistributedDataParallel, settings: Settings, models: PreparedModels) -> None:
    """Gives the model a `DDPStrategy` as its hook, for as long as the model lives."""
    _refuse_python_reducer(model)
    if getattr(model, "skip_all_reduce_unused_params", False):
        raise ValueError("A communication hook needs every bucket. Turn `skip_all_reduce_unused_params` off.")
    strategy = DDPStrategy(model, models.add(model), settings)
    close_with(model, strategy.close)
    _register(model, strategy, settings, models)
    models.strategies[model] = strategy
    if observer := models.observers.pop(model, None):
        observer.close()
    if strategy.use is not None:
        models.step_listeners.add(strategy.use)


def install_observer(model: DistributedDataParallel, settings: Settings, models: PreparedModels) -> None:
    """Has the model measured, unless a strategy does that already. Every rank of the model must call it."""
    if model not in models.strategies and model.process_group.size() > 1:
        models.observers[model] = observer = DDPObserver(model, models.add(model), settings)
        weakref.finalize(model, observer.close)


def _register(model: DistributedDataParallel, hook: Callable, settings: Settings, models: PreparedModels) -> None:
    watch = BypassWatch(settings.name, hook, models.add(model))
    register_with_ddp(model, watch if settings.has_hook else hook, settings.name)
    if settings.has_hook:
        models.bypass_watches[model] = watch
        models.step_listeners.add(watch)


def _refuse_python_reducer(model: DistributedDataParallel) -> None:
    if uses_python_reducer(model):
        raise ValueError(
            "Communication hooks and sharded gradients do not work in Dynamo's `python_reducer` mode, which drops "
            "their result. Leave `torch._dynamo.config.optimize_ddp` at its default, or set no hook."
        )
