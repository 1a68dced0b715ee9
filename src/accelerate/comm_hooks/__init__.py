"""
Gradient communication for DDP and FSDP2. `attach` puts a hook on a model, and `all_reduce` averages any tensors.

`import accelerate` loads this module, so it imports nothing else of ours until a name is used.
"""

from pkgutil import resolve_name
from typing import Any


# The folders of `features/` in the order of their patches, one a line, each with the public names that it adds.
FEATURES: dict[str, dict[str, str]] = {
    "engine": {"attach": "api", "all_reduce": "tensors", "Handle": "handle"},
    "quantization": {},
    "auto": {},
    "power_sgd": {},
    "fsdp2": {},
    "sharded_optimizer": {},
    "local_steps": {},
    "watchdog": {},
    "report": {},
    "bench": {},
}

_MODULES = {name: module for names in FEATURES.values() for name, module in names.items()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(f"{__name__}.{_MODULES[name]}:{name}")
