"""Fills in, reads and combines the communication fields of a `DistributedDataParallelKwargs`, called the handler."""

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
        _environment: The settings that the environment variables held when the fields were filled in.
        _filled: The fields that the script did not set, each with the value that it was given instead.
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
    """Parses and returns the fields that the script has set. A filled-in value counts only if it was edited since."""
    filled = getattr(handler, "_filled", {})
    values = {field: getattr(handler, field) for field in FIELDS}
    return parse_python_fields({field: v for field, v in values.items() if field not in filled or filled[field] != v})


def fill_fields(handler: Fields) -> None:
    """
    Normalizes the fields that the script has set, and fills in the other fields. Changes `handler` in place.

    A field is filled in from its environment variable, or else with its default. Raises `ValueError` for an invalid
    value.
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
    """Returns the `Settings` that result from the handler's current fields and the environment variables."""
    environment: Layers = getattr(handler, "_environment", None) or read_environment(os.environ)
    return Settings.from_layers({**environment, PYTHON: _python_fields(handler)}, getattr(handler, "comm_state", None))


def choose_handler(handler: Handler | None, comm_hook: Any, handler_class: type[Handler]) -> Handler | None:
    """
    Returns the `DistributedDataParallelKwargs` that a new `Accelerator` should use.

    The result combines `handler` and `comm_hook`, and `handler` itself is not changed. If neither is given, the result
    is a new handler when the environment holds settings, and `None` otherwise. Raises `ValueError` if `handler` and
    `comm_hook` set a communication field to different values.

    Args:
        handler: The handler that the script passed in `kwargs_handlers`, if any.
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

    An instance of a subclass gets the attribute of its base class. Warns if a handler of another class has been given
    the same attribute, because only the last handler takes effect.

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
