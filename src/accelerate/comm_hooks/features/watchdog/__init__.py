"""
The watchdog explains why a distributed job does not start, why it hangs, or that its ranks hold different weights.

It runs in every job that has a `ddp_*` setting, and has four parts:

- `interface.py` makes gloo use the network interface that reaches the main machine.
- `start.py` prints which machines have not joined while torch waits for them. `workers.py` makes sure that the
  launcher ends if the job fails.
- `monitor.py` notices that this rank is stuck in a collective, and prints which ranks it is waiting for. For that,
  each rank publishes its state regularly (`heartbeat.py`), and one rank compares the states (`roll_call.py`).
- `drift.py` warns if the weights differ between ranks.

The ranks exchange this information as JSON through the `TCPStore` that torch has opened for its own rendezvous. The
store still works when a collective hangs.

Start reading at the two modules that the rest of accelerate calls: `launch.py` before the process group exists, and
`entry.py` afterwards.
"""

from typing import TYPE_CHECKING

from ...config.schema import Feature
from .options import STALL_TIMEOUT


if TYPE_CHECKING:
    from ...handle import Handle


def _before_hook(handle: "Handle") -> None:
    """Starts the stall watchdog, if it is enabled, for a model whose communication hook is about to be installed."""
    from .entry import before_hook

    before_hook(handle)


def _on_attach(handle: "Handle") -> None:
    """Starts the watchdog's checks for stalls and differing weights, if enabled, once a model's hook is installed."""
    from .entry import watch_model

    watch_model(handle)


FEATURE = Feature(fields=(STALL_TIMEOUT,), before_hook=_before_hook, on_attach=_on_attach)
