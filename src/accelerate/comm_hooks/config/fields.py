"""
The methods that `DistributedDataParallelKwargs` inherits. `import accelerate` loads this module, so it leaves the
work, and the parser that the work needs, to `config.handler`.
"""

import copy
import enum
from collections.abc import Collection
from typing import TYPE_CHECKING, ClassVar


if TYPE_CHECKING:
    from .settings import Layers, Settings


class CommHookFields:
    """
    Fills the fields left at `None` from the environment or with their defaults, and remembers which those were, so
    that a value from Python wins even if it equals the default or is assigned later.
    """

    # Slots keep the bookkeeping out of `vars(handler)`, which callers pass around as arguments.
    __slots__ = ("_environment", "_filled")
    _environment: "Layers"
    _filled: dict[str, object]
    _hook_type: ClassVar[type[enum.Enum]]

    def __post_init__(self) -> None:
        from .handler import fill_fields

        fill_fields(self)

    def __setattr__(self, name: str, value: object) -> None:
        if name in getattr(self, "_filled", ()):
            self._filled = {field: filled for field, filled in self._filled.items() if field != name}
        super().__setattr__(name, value)

    def comm_settings(self) -> "Settings":
        """
        Validates the fields as they are now.

        Returns:
            `Settings`: The hook, its options, and where they came from.

        Example:

        ```python
        >>> DistributedDataParallelKwargs(comm_hook="FP16").comm_settings().hook
        'fp16'
        ```
        """
        from .handler import settings_of

        return settings_of(self)

    def to_dict(
        self, ignore_keys: Collection[str] = ("comm_hook", "comm_wrapper", "comm_state_option")
    ) -> dict[str, object]:
        """The arguments of `DistributedDataParallel`, and those of the hook's three that `ignore_keys` leaves in."""
        from .table import FEATURE_FIELDS

        ignored = {*ignore_keys, "comm_state", *FEATURE_FIELDS}
        kept = {key: value for key, value in vars(self).items() if key not in ignored}
        # A subclass may add DDP's `process_group`, which cannot be copied.
        return {key: value if key == "process_group" else copy.deepcopy(value) for key, value in kept.items()}
