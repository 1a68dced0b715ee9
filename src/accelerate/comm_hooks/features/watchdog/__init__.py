"""
The watchdog makes a job on several machines start, or say what is wrong and where. It runs in every job that has a
`ddp_*` setting, and has four parts:

- `interface` has gloo use the network interface that reaches the main machine.
- `start` says which machines have not joined.
- `monitor` says which ranks a waiting rank waits for. It learns that from the `heartbeat` of each rank.
- `drift` compares the weights of the ranks.

The parts talk through the store that torch has opened already, in JSON. The rest of accelerate calls `launch`
before the process group exists, and `entry` afterwards.
"""

from typing import TYPE_CHECKING

from ...config.schema import Feature
from .options import STALL_TIMEOUT


if TYPE_CHECKING:
    from ...handle import Handle


def _before_hook(handle: "Handle") -> None:
    from .entry import before_hook

    before_hook(handle)


def _on_attach(handle: "Handle") -> None:
    from .entry import watch_model

    watch_model(handle)


FEATURE = Feature(fields=(STALL_TIMEOUT,), before_hook=_before_hook, on_attach=_on_attach)
