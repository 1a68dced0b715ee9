"""What `DistributedDataParallelKwargs` does with its fields about communication."""

import copy
import dataclasses
import enum
import os
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from .environment import read_environment
from .parsing import FIELDS, parse_fields
from .settings import PYTHON, Layers, Settings, merge
from .table import HOOKS
from .values import choose, is_blank


_UNSET: dict[str, Any] = {
    "comm_hook": "no",
    "comm_wrapper": "no",
    "comm_state_option": {},
    "bucket_cap_mb": 25,
    "shard_optimizer": False,
}
_NOT_FOR_DDP = ("comm_hook", "comm_wrapper", "comm_state_option", "comm_state", "shard_optimizer")


def _parse(values: Mapping[str, Any]) -> dict[str, Any]:
    return parse_fields(values, lambda field: f"`{field}` in Python", from_python=True)


class CommHookFields:
    """
    Fills the fields left at `None` from the environment or with their defaults, and remembers which those were, so
    that a value from Python wins even if it equals the default or is assigned later.
    """

    # Slots keep the bookkeeping out of `vars(handler)`, which callers pass around as arguments.
    __slots__ = ("_environment", "_filled")
    _hook_type: ClassVar[type[enum.Enum]]

    def __post_init__(self) -> None:
        given = self._python_fields()
        self._environment = read_environment(os.environ)
        merged = merge({**self._environment, PYTHON: given})
        filled = {}
        for field in FIELDS:
            value = merged[field][0] if field in merged else copy.copy(_UNSET[field])
            if field in ("comm_hook", "comm_wrapper") and isinstance(value, str) and value in HOOKS:
                value = self._hook_type(value)
            # The caller may go on to edit the dictionary that it passed.
            if not (field in given and isinstance(getattr(self, field), dict)):
                setattr(self, field, value)
            if field not in given:
                filled[field] = copy.deepcopy(value)
        self._filled = filled

    def __setattr__(self, name: str, value: Any) -> None:
        if name in getattr(self, "_filled", ()):
            self._filled = {field: filled for field, filled in self._filled.items() if field != name}
        super().__setattr__(name, value)

    def _python_fields(self) -> dict[str, Any]:
        filled = getattr(self, "_filled", {})
        values = {field: getattr(self, field) for field in FIELDS}
        return _parse({field: v for field, v in values.items() if field not in filled or filled[field] != v})

    def comm_settings(self) -> Settings:
        """The validated settings, as of now."""
        environment: Layers = getattr(self, "_environment", None) or read_environment(os.environ)
        return Settings.from_layers({**environment, PYTHON: self._python_fields()}, getattr(self, "comm_state", None))

    def to_dict(self, ignore_keys: Collection[str] = _NOT_FOR_DDP) -> dict[str, Any]:
        # A process group or a user's state cannot be copied. Callers that name keys predate the last two fields.
        ignored = {*ignore_keys, "comm_state", "shard_optimizer"}
        return {key: copy.deepcopy(value) for key, value in vars(self).items() if key not in ignored}

    def register_comm_hook(self, model: Any) -> None:
        """Registers the hook on a `DistributedDataParallel` model. Every rank of the model must call it."""
        from .replica import register_hook

        register_hook(model, self.comm_settings())


def choose_handler(handler: Any, comm_hook: Any, handler_class: Any) -> Any:
    """The handler of an `Accelerator`: the one passed, with `comm_hook` added. `None` if nothing is set anywhere."""
    if is_blank(comm_hook):
        return handler_class() if handler is None and read_environment(os.environ) else handler
    fields = {"comm_hook": comm_hook}
    if isinstance(comm_hook, Mapping):
        names = [field.name for field in dataclasses.fields(handler or handler_class)]
        fields = {choose(key, names, "key in `comm_hook`"): value for key, value in comm_hook.items()}
    if handler is None:
        return handler_class(**fields)
    already = handler._python_fields()
    for field, value in _parse({field: value for field, value in fields.items() if field in FIELDS}).items():
        if already.get(field, value) != value:
            raise ValueError(
                f"`Accelerator(comm_hook=...)` sets {field} to {value}, but the `DistributedDataParallelKwargs` "
                f"handler sets it to {already[field]}. Set it in one place."
            )
    combined = copy.copy(handler)
    for field, value in fields.items():
        if value is not None:
            setattr(combined, field, value)
    CommHookFields.__post_init__(combined)
    return combined


def handler_attribute(handler: Any, attributes: Mapping[type, str]) -> str:
    """The `Accelerator` attribute that holds `handler`, which may be of a subclass."""
    for handler_class in type(handler).__mro__:
        if handler_class in attributes:
            return attributes[handler_class]
    raise KeyError(type(handler))
