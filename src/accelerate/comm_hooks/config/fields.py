"""
Defines the base class that gives `DistributedDataParallelKwargs` its behaviour for communication settings.

`import accelerate` loads this module. To keep that import light, the methods import the code that parses settings only
when they are called.
"""

import copy
import enum
from collections.abc import Collection
from typing import TYPE_CHECKING, ClassVar


if TYPE_CHECKING:
    from .settings import Layers, Settings


class CommHookFields:
    """
    A base class of `DistributedDataParallelKwargs` that tracks which communication fields the script has set.

    A field that is left at `None` is filled in from its environment variable, or else with its default. The class
    remembers which fields were filled in. Every other value counts as set in Python and overrides the launcher's
    value, even if it equals the default or is assigned after construction.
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
        Validates the current values of the fields, and merges them with the settings from the launcher.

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
        """
        Returns the fields as a dictionary of keyword arguments for `DistributedDataParallel`.

        The fields in `ignore_keys` are left out. By default these are the three that describe the hook. `comm_state`
        and the fields that features add, such as `shard_optimizer`, are always left out. All values except a
        `process_group` are deep copies.
        """
        from .table import FEATURE_FIELDS

        ignored = {*ignore_keys, "comm_state", *FEATURE_FIELDS}
        kept = {key: value for key, value in vars(self).items() if key not in ignored}
        # A subclass may add DDP's `process_group`, which cannot be copied.
        return {key: value if key == "process_group" else copy.deepcopy(value) for key, value in kept.items()}
