"""
Gradient communication for DDP and FSDP2. `attach` puts a hook on a model, and `all_reduce` averages any tensors.

To follow the code, start at `api.py`, or at `session.py` for the way through `Accelerator.prepare`.

`import accelerate` loads this module. To keep that import fast, each public name is imported at its first use.
"""

from typing import Any


__all__ = ["Handle", "all_reduce", "attach"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .api import attach
    from .handle import Handle
    from .tensors import all_reduce

    return {"Handle": Handle, "all_reduce": all_reduce, "attach": attach}[name]
