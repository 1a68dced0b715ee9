"""
The methods that `DistributedDataParallelKwargs` inherits. `import accelerate` loads this module, so it leaves the
work, and the parser that the work needs, to `handler`.
"""

import copy
import enum
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, ClassVar


if TYPE_CHECKING:
    from .settings import Layers, Settings


_NOT_FOR_DDP = ("comm_hook", "comm_wrapper", "comm_state_option", "comm_state", "shard_optimizer")


class CommHookFields:
    """
    Fills the fields left at `None` from the environment or with their defaults, and remembers which those were, so
    that a value from Python wins even if it equals the default or is assigned later.
    """

    # Slots keep the bookkeeping out of `vars(handler)`, which callers pass around as arguments.
    __slots__ = ("_environment", "_filled")
    _environment: "Layers"
    _filled: dict[str, Any]
    _hook_type: ClassVar[type[enum.Enum]]

    def __post_init__(self) -> None:
        from .handler import fill_fields

        fill_fields(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in getattr(self, "_filled", ()):
            self._filled = {field: filled for field, filled in self._filled.items() if field != name}
        super().__setattr__(name, value)

    def comm_settings(self) -> "Settings":
        """The validated settings, as of now."""
        from .handler import settings_of

        return settings_of(self)

    def to_dict(self, ignore_keys: Collection[str] = _NOT_FOR_DDP) -> dict[str, Any]:
        # A process group or a user's state cannot be copied. Callers that name keys predate the last two fields.
        ignored = {*ignore_keys, "comm_state", "shard_optimizer"}
        kept = {key: value for key, value in vars(self).items() if key not in ignored}
        # A subclass may add DDP's `process_group`.
        return {key: value if key == "process_group" else copy.deepcopy(value) for key, value in kept.items()}

    def register_comm_hook(self, model: Any) -> None:
        """Registers the hook on a `DistributedDataParallel` model. Every rank of the model must call it."""
        from .registration import register_hook

        register_hook(model, self.comm_settings())
