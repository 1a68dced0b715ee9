"""Puts a communication hook on a model, with or without an `Accelerator`."""

import os
from collections.abc import Callable
from functools import partial

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..utils.value_parsers import choose
from .config.environment import read_environment
from .config.parsing import FIELDS, parse_python_fields
from .config.settings import PYTHON, Settings
from .config.table import PARALLELISMS
from .ddp.handle import DDPHandle
from .handle import Handle
from .preparation.agreed_settings import agreed_settings
from .preparation.handles import handle_class_for, start_handle
from .preparation.registry import process_registry
from .runtime.notices import Notices
from .runtime.torch_internals import ddp_argument_names, without_compilation


def attach(model: nn.Module, comm_hook: object, **fields: object) -> Handle:
    """
    Puts a communication hook on a model, and replaces any hook that `attach` or `prepare` has put there before.

    Every rank must call this function with the same settings. The call blocks until the ranks have compared their
    settings, and raises on every rank if the settings differ.

    Args:
        model (`torch.nn.Module`):
            A `DistributedDataParallel`, or a model that `fully_shard` has sharded. The model may be compiled.
        comm_hook (`str`, `DDPCommunicationHookType` or `Callable`):
            The name of a built-in hook, a hook function of your own, or `None` to use the hook that the environment
            variable `ACCELERATE_DDP_COMM_HOOK` names.
        fields:
            Other fields of `DistributedDataParallelKwargs`, such as `comm_state_option`. A field that you leave out is
            read from its `ACCELERATE_DDP_*` environment variable.

    Returns:
        `Handle`: Gives access to the hook's statistics and state, and can take the hook off again.

    Example:

    ```python
    >>> model = DistributedDataParallel(module)
    >>> handle = attach(model, "bf16", comm_state_option={"exclude": ["head"]})
    ```
    """
    model = without_compilation(model)
    handle_class = handle_class_for(model)
    if handle_class is None:
        raise TypeError(
            f"`attach` takes a model under {' or '.join(PARALLELISMS)}, and this is a {type(model).__name__}. Wrap it "
            "first, as in `DistributedDataParallel(model)`."
        )
    handle = _attach_unprepared(handle_class, model, partial(_read_fields, {"comm_hook": comm_hook, **fields}))
    handle.measure()
    return handle


def _read_fields(fields: dict[str, object]) -> Settings:
    """
    Turns the keyword arguments of `attach` into `Settings`, the validated choice of a communication hook and its
    options. `ACCELERATE_DDP_*` environment variables fill in the arguments that were left out.

    Raises for an unknown or invalid argument, and for an argument of DDP's constructor, since the model is wrapped
    already. Also raises for a setting that changes how the optimizer steps, since `attach` gets no optimizer. If such
    a setting comes from the environment, it is dropped with a warning instead.
    """
    if for_constructor := fields.keys() & ddp_argument_names():
        name = min(for_constructor)
        raise ValueError(f"`{name}` is fixed once the model is wrapped. Pass it to `DistributedDataParallel` instead.")
    known = {choose(name, [*FIELDS, "comm_state"], "argument of `attach`"): value for name, value in fields.items()}
    comm_state = known.pop("comm_state", None)
    given = parse_python_fields(known)
    settings = Settings.from_layers({**read_environment(os.environ), PYTHON: given}, comm_state)
    for name in settings.acts_on_optimizer:
        problem = f"`{name}` acts on the optimizer, which `attach` does not see. Use `Accelerator.prepare` for that."
        if name in given:
            raise ValueError(problem)
        settings = settings.with_notice(problem, drop=name)
    return settings


def _attach_unprepared(handle_class: type[Handle], model: nn.Module, read: Callable[[], Settings]) -> Handle:
    """
    Installs a communication hook on `model` outside `Accelerator.prepare`, and returns a new `Handle`, the object that
    owns the hook.

    Every rank that trains the model must call this function. It blocks until the ranks have compared their settings,
    and raises if the settings differ.

    Args:
        handle_class: The subclass of `Handle` for the model's kind of parallelism, such as DDP or FSDP2.
        read: Returns this rank's settings. The settings are read inside the ranks' comparison, so that an invalid
            setting on one rank raises on all ranks.
    """
    group, device = handle_class.peers_of(model)
    settings = agreed_settings(read, group, device)
    handle = handle_class(model, settings, Notices(is_main=group.rank() == 0))
    if group.size() == 1 and settings.built_in and settings.compresses:
        handle.notices.say(f"DDP communication hook: {settings.name} is idle, as the model has only one rank.")
    start_handle(handle, model, lambda: handle.install_hook(settings))
    return handle


def register_comm_hook(model: DistributedDataParallel, read: Callable[[], Settings]) -> None:
    """
    Installs on `model` the communication hook that is named in the settings which `read` returns. This implements
    `DistributedDataParallelKwargs.register_comm_hook`, which `Accelerator.prepare` calls and which a script may call
    too. Every rank must call this function.

    If the settings name no hook, no hook is registered with DDP. DDP accepts only one hook, and a subclass of
    `DistributedDataParallelKwargs` may want to register its own.
    """
    handle, settings = process_registry().handle_of(model), read()
    if handle is not None and not handle.has_hook:
        # The model has a handle that waits for its hook. `prepare` made that handle, and has checked that the ranks
        # agree on the settings.
        handle.install_hook(settings)
    elif settings.has_hook:
        _attach_unprepared(DDPHandle, model, read)
