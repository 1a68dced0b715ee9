"""
Implements `accelerate comm-bench`, which times a user's training step under each communication hook.

The command starts the user's script once, records the first training step, and replays that step under each hook. Each
rank has two processes: the supervisor, which `accelerate launch` starts, and the script, which the supervisor starts.

1. The supervisor (`commands/comm_bench_rank.py`) calls `runner.run_script`, which starts `bootstrap.py` as a child.
2. `bootstrap.py` protects the user's files, and then runs the script. `sandbox.py` has the kernel block writes,
   `write_guard.py` names a blocked write, and `overlay.py` sends Python's writes to a scratch folder.
3. When the script prepares its first model, `probe.py` starts to record forward passes, backward passes and optimizer
   steps (`recording.py`).
4. Once a whole step is recorded, `comparison.py` measures the network (`link.py`), and times replays of the step under
   each hook. Each hook gives one row of the results (`rows.py`).
5. The script's process writes the results to a file (`status.py`), and the supervisor kills the script. Rank 0 prints
   the table (`table.py`) and a recommendation.

If the user gives no script, `workload.py` is the script. Start reading at `runner.py`, and then `comparison.py`.
"""

import os

from ...config.schema import Feature
from .variables import FOLDER_VARIABLE


def _on_attach(handle: object) -> None:
    """
    Starts to record the script's training step if `accelerate comm-bench` has started this process.

    This is called whenever a model's communication hook has been set up. Calls after the first do nothing, and
    `handle`, the object that manages that model's hook, is not used.
    """
    if FOLDER_VARIABLE in os.environ:
        from .probe import process_probe

        process_probe()


FEATURE = Feature(on_attach=_on_attach)
