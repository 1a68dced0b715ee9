"""
Runs the user's script under an overlay: `python -P bootstrap.py FOLDER SCRATCH PIPE [-m] SCRIPT [ARGUMENTS]`.

It leaves it to the script to import accelerate, since a script may set variables that libraries read on import.
"""

import importlib.util
import os
import runpy
import signal
import sys
import threading
import traceback
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType


def _sibling(name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, Path(__file__).with_name(f"{name}.py"))
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _end_with_parent(pipe: int) -> None:
    """Nothing is ever written to `pipe`, which closes when the parent ends in any way."""
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


def _after_step(optimizer: object, *_: object) -> None:
    resolve_name("accelerate.comm_hooks.features.bench.probe:process_probe")().after_step(optimizer)


def main() -> None:
    folder, scratch, pipe, *command = sys.argv[1:]
    threading.Thread(target=_end_with_parent, args=[int(pipe)], daemon=True).start()
    is_module = command[0] == "-m"
    sys.argv = command[is_module:]
    home = Path.cwd() if is_module else Path(sys.argv[0]).resolve().parent
    own, stop, overlay = Path(folder), _sibling("status").stop, _sibling("overlay").Overlay
    harm = "The script cannot be timed without harm, so it was stopped: {}. No file has changed."
    overlay(Path(scratch), own, [home, Path.cwd()], lambda why: stop(own, refusal=harm.format(why))).install()

    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))
    sys.path.insert(0, str(home))
    try:
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception:
        # Exiting would make the other ranks fail too, and their errors might be taken for the cause.
        traceback.print_exc()
        stop(own, has_crashed=True)


if __name__ == "__main__":
    main()
