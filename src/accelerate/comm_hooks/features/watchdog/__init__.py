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

from ....utils.value_parsers import number
from ...config.schema import Feature, Field


STALL_TIMEOUT = Field(
    "stall_timeout",
    number(1),
    None,
    "Seconds that a rank may wait for another before the job ends with an error. By default the process group's own "
    "timeout",
)

FEATURE = Feature(
    fields=(STALL_TIMEOUT,),
    before_hook="features.watchdog.entry:before_hook",
    on_attach="features.watchdog.entry:watch_model",
)
