"""What `DistributedDataParallelKwargs` does with its fields about communication."""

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
    """What a handler remembers beside its dataclass fields."""

    _environment: Layers
    _filled: dict[str, object]
    _hook_type: ClassVar[type[enum.Enum]]


class Handler(Fields, Protocol):
    """A `DistributedDataParallelKwargs`."""

    __dataclass_fields__: ClassVar[dict]

    def to_kwargs(self) -> dict[str, Any]: ...


def _python_fields(handler: Fields) -> dict[str, Any]:
    """The fields that Python set, as opposed to those that were filled in."""
    filled = getattr(handler, "_filled", {})
    values = {field: getattr(handler, field) for field in FIELDS}
    return parse_python_fields({field: v for field, v in values.items() if field not in filled or filled[field] != v})


def fill_fields(handler: Fields) -> None:
    """Parses the fields that Python set, and fills the others from the environment or with their defaults."""
    given = _python_fields(handler)
    handler._environment = read_environment(os.environ)
    merged = merge({**handler._environment, PYTHON: given})
    filled = {}
    for field in FIELDS:
        value = merged[field][0] if field in merged else copy.copy(FIELDS[field].default)
        if field in ("comm_hook", "comm_wrapper") and isinstance(value, str) and value in HOOKS:
            value = handler._hook_type(value)
        # The caller may go on to edit the dictionary that it passed.
        if not (field in given and isinstance(getattr(handler, field), dict)):
            setattr(handler, field, value)
        if field not in given:
            filled[field] = copy.deepcopy(value)
    handler._filled = filled


def settings_of(handler: Fields) -> Settings:
    environment: Layers = getattr(handler, "_environment", None) or read_environment(os.environ)
    return Settings.from_layers({**environment, PYTHON: _python_fields(handler)}, getattr(handler, "comm_state", None))


def choose_handler(handler: Handler | None, comm_hook: Any, handler_class: type[Handler]) -> Handler | None:
    """The handler of an `Accelerator`: the one passed, with `comm_hook` added. `None` if nothing is set anywhere."""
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
    """The `Accelerator` attribute that holds `handler`, which may be of a subclass. `passed` has each class so far."""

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
