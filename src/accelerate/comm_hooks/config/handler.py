"""
Fills in, reads and combines the communication fields, such as `comm_hook`, of a `DistributedDataParallelKwargs`.

This module calls such an object a handler, because scripts pass it to `Accelerator` in `kwargs_handlers`.
"""

import copy
import dataclasses
import enum
import os
import warnings
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Protocol

from ...utils.value_parsers import choose, is_blank
from .environment import read_environment
from .parsing import FIELDS, parse_python_fields
from .settings import PYTHON, Layers, Settings, merge
from .table import HOOKS


class Fields(Protocol):
    """
    The private attributes that a `DistributedDataParallelKwargs` keeps beside its dataclass fields.

    Attributes:
        _environment: The communication settings that the `ACCELERATE_DDP_*` variables held when the unset fields were
            given values, as `{where it was set: {field: value}}`.
        _filled: The fields that the script did not set, each with the value that it got from its variable or its
            default.
        _hook_type: The enum `DDPCommunicationHookType`.
    """

    _environment: Layers
    _filled: dict[str, object]
    _hook_type: ClassVar[type[enum.Enum]]


class Handler(Fields, Protocol):
    """The type of a `DistributedDataParallelKwargs`, as far as this module uses it."""

    __dataclass_fields__: ClassVar[dict]

    def to_kwargs(self) -> dict[str, Any]: ...


def _python_fields(handler: Fields) -> dict[str, Any]:
    """
    Returns `{field: parsed value}` for the communication fields that the script itself has set on `handler`.

    `handler` is a `DistributedDataParallelKwargs`. Blank fields are left out. So is a field that got its value from an
    environment variable or a default, unless the script has since assigned or edited that value.
    """
    filled = getattr(handler, "_filled", {})
    values = {field: getattr(handler, field) for field in FIELDS}
    return parse_python_fields({field: v for field, v in values.items() if field not in filled or filled[field] != v})


def fill_fields(handler: Fields) -> None:
    """
    Gives a value to each communication field of `handler`, a `DistributedDataParallelKwargs`, in place.

    A field that the script has set is parsed, so that "FP16" becomes `DDPCommunicationHookType.FP16`. A dictionary
    that the script passed is checked, but stays the same object.

    Every other field gets the value of its `ACCELERATE_DDP_*` variable, or else its default. Raises `ValueError` for
    an invalid value.
    """
    given = _python_fields(handler)
    handler._environment = read_environment(os.environ)
    merged = merge({**handler._environment, PYTHON: given})
    filled = {}
    for field in FIELDS:
        value = merged[field][0] if field in merged else copy.copy(FIELDS[field].default)
        if field in ("comm_hook", "comm_wrapper") and isinstance(value, str) and value in HOOKS:
            value = handler._hook_type(value)
        # A dictionary that the script passed is kept as the same object, because the script may edit it later.
        if not (field in given and isinstance(getattr(handler, field), dict)):
            setattr(handler, field, value)
        if field not in given:
            filled[field] = copy.deepcopy(value)
    handler._filled = filled


def settings_of(handler: Fields) -> Settings:
    """
    Returns the communication settings (hook, options and so on) that `handler` asks for, merged and checked.

    `handler` is a `DistributedDataParallelKwargs`. The fields that the script has set on it override the
    `ACCELERATE_DDP_*` environment variables. The variables count as they were when `fill_fields` ran, which is in the
    handler's constructor. They are read anew only if they held no settings then. Raises `ValueError` for invalid
    settings.
    """
    environment: Layers = getattr(handler, "_environment", None) or read_environment(os.environ)
    return Settings.from_layers({**environment, PYTHON: _python_fields(handler)}, getattr(handler, "comm_state", None))


def choose_handler(handler: Handler | None, comm_hook: Any, handler_class: type[Handler]) -> Handler | None:
    """
    Returns the `DistributedDataParallelKwargs` that a new `Accelerator` should use.

    The result combines `handler` and `comm_hook`, and `handler` itself is not changed. If neither is given, the result
    is a new handler when `ACCELERATE_DDP_*` variables hold communication settings, and `None` otherwise. Raises
    `ValueError` if `handler` and `comm_hook` set a communication field to different values.

    Args:
        handler: The `DistributedDataParallelKwargs` that the script passed in `kwargs_handlers`, if any.
        comm_hook: The `Accelerator`'s argument: a hook, a mapping from field names to values, or `None`.
        handler_class: `DistributedDataParallelKwargs`.
    """
    if is_blank(comm_hook):
        return handler_class() if handler is None and read_environment(os.environ) else handler
    fields = {"comm_hook": comm_hook}
    if isinstance(comm_hook, Mapping):
        names = [field.name for field in dataclasses.fields(handler or handler_class)]
        fields = {choose(key, names, "key in `comm_hook`"): value for key, value in comm_hook.items()}
    if handler is None:
        return handler_class(**fields)
    already = _python_fields(handler)
    added = parse_python_fields({field: value for field, value in fields.items() if field in FIELDS})
    for field, value in added.items():
        if already.get(field, value) != value:
            raise ValueError(
                f"`Accelerator(comm_hook=...)` sets {field} to {value}, but the `DistributedDataParallelKwargs` "
                f"handler sets it to {already[field]}. Set it in one place."
            )
    combined = copy.copy(handler)
    for field, value in fields.items():
        if value is not None:
            setattr(combined, field, value)
    fill_fields(combined)
    return combined


def handler_attribute(handler: object, attributes: Mapping[type, str], passed: Collection[type] = ()) -> str:
    """
    Returns the name of the `Accelerator` attribute in which to store `handler`, an entry of `kwargs_handlers`.

    An instance of a subclass gets the attribute of its base class. Warns if a different class in `passed` maps to the
    same attribute, because only the last handler takes effect.

    Args:
        attributes: The attribute's name for each handler class that accelerate knows.
        passed: The classes of the entries of `kwargs_handlers` that have been seen so far.
    """

    def known_base(handler_class: type) -> type:
        for base in handler_class.__mro__:
            if base in attributes:
                return base
        raise KeyError(handler_class)

    base = known_base(type(handler))
    if any(other is not type(handler) and known_base(other) is base for other in passed):
        message = f"`kwargs_handlers` holds several kinds of {base.__name__}, and only the last counts. Merge them."
        warnings.warn(message, stacklevel=3)
    return attributes[base]
