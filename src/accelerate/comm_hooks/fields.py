"""
The methods that `DistributedDataParallelKwargs` inherits. `import accelerate` loads this module, so it leaves the
work, and the parser that the work needs, to `config.handler`.
"""

import copy
import enum
from collections.abc import Collection
from typing import TYPE_CHECKING, ClassVar


if TYPE_CHECKING:
    from torch.nn.parallel import DistributedDataParallel

    from .config.settings import Layers, Settings


_ADDED = ("comm_state", "shard_optimizer", "comm_report")
_NOT_FOR_DDP = ("comm_hook", "comm_wrapper", "comm_state_option", *_ADDED)


class CommHookFields:
    """
    Fills the fields left at `None` from the environment or with their defaults, and remembers which those were, so
    that a value from Python wins even if it equals the default or is assigned later.
    """

    # Parameters keep the bookkeeping out of `vars(handler)`, which callers pass around as arguments.
    __slots__ = ("_environment", "_filled")
    _environment: "Layers"
    _filled: dict[str, object]
    _hook_type: ClassVar[type[enum.Enum]]

    def __post_init__(self) -> None:
        from .config.handler import fill_fields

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
        >>> DistributedDataParallelKwargs(comm_hook="INT4").comm_settings().hook
        'int4'
        ```
        """
        from .config.handler import settings_of

        return settings_of(self)

    def to_dict(self, ignore_keys: Collection[str] = _NOT_FOR_DDP) -> dict[str, object]:
        """The fields that are arguments of `DistributedDataParallel`, or with `ignore_keys` all but those."""
        # A process group or a user's state cannot be copied. Callers that name keys predate the added fields.
        ignored = {*ignore_keys, *_ADDED}
        kept = {key: value for key, value in vars(self).items() if key not in ignored}
        # A subclass may add DDP's `process_group`.
        return {key: value if key == "process_group" else copy.deepcopy(value) for key, value in kept.items()}

    def register_comm_hook(self, model: "DistributedDataParallel") -> None:
        """
        Registers the hook on a model that you wrapped yourself. `Accelerator.prepare` does it for any other.

        Args:
            model (`torch.nn.parallel.DistributedDataParallel`):
                A model without a hook. Every one of its ranks must make the call.

        Example:

        ```python
        >>> model = DistributedDataParallel(module)
        >>> DistributedDataParallelKwargs(comm_hook="int4").register_comm_hook(model)
        ```
        """
        from .strategies.ddp.install import install_hook
        from .strategies.registry import process_registry

        install_hook(model, self.comm_settings(), process_registry().models)
