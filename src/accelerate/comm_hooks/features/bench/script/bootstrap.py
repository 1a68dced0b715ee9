"""
Runs the user's script with a probe on its optimizers: `python bootstrap.py FOLDER PIPE [-m] SCRIPT [ARGUMENTS]`.

It is started by its path and imports only torch first, since a script may set variables that libraries read on import.
"""

import os
import runpy
import signal
import sys
import threading
import traceback
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING


if TYPE_CHECKING:
    from accelerate.comm_hooks.features.bench.script.probe import Probe


@cache
def _probe(folder: str) -> "Probe":
    from accelerate.comm_hooks.features.bench.script.probe import Probe

    return Probe(Path(folder))


def _end_with_parent(pipe: int) -> None:
    """Nothing is ever written to `pipe`, which closes when the parent ends in any way."""
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    folder, pipe, *command = sys.argv[1:]
    threading.Thread(target=_end_with_parent, args=[int(pipe)], daemon=True).start()
    is_module = command[0] == "-m"
    sys.argv = command[is_module:]
    sys.path[0] = os.getcwd() if is_module else str(Path(sys.argv[0]).resolve().parent)

    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(torch.compiler.disable(lambda stepped, *_: _probe(folder).after_step(stepped)))
    try:
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception:
        # Exiting would make the other ranks fail too, and their errors might be taken for the cause.
        traceback.print_exc()
        _probe(folder).stop(has_crashed=True)


if __name__ == "__main__":
    main()
