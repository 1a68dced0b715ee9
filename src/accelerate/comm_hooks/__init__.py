"""
Communication hooks, which make DDP and FSDP2 send fewer bytes when the ranks average their gradients.

Three names are public. `attach` puts a hook on a model, and returns a `Handle` with the hook's statistics and state.
`all_reduce` averages any tensors with a hook's compression, and needs no model.

Start reading at `api.py` for `attach`, or at `session.py` for the way through `Accelerator.prepare`. From there, a
gradient goes down through these packages:

1. `ddp/` receives each bucket of gradients from DDP.
2. `averaging/` decides what to send for the bucket, and keeps any state between steps.
3. `collectives/` all-reduces the values, in encoded form.
4. `codecs/` turns the values into bytes and back, and `runtime/` moves the bytes between the ranks.

Beside that path, `config/` parses the settings, `preparation/` sets a model's hook up, and `checkpoint/` saves the
hook's state. Each folder of `features/` adds something optional, such as the quantizing hooks or FSDP2.

`import accelerate` loads this module. To keep that import fast, each public name is imported at its first use.
"""

from typing import Any


__all__ = ["Handle", "all_reduce", "attach"]


def __getattr__(name: str) -> Any:
    """
    Returns the public name `attach`, `all_reduce` or `Handle`, which is imported only now to keep `import accelerate`
    fast. Raises `AttributeError` for any other name.
    """
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .api import attach
    from .handle import Handle
    from .tensors import all_reduce

    return {"Handle": Handle, "all_reduce": all_reduce, "attach": attach}[name]
