"""
Runs the user's script: `python -P bootstrap.py FOLDER SCRATCH SOCKET [-m] SCRIPT [ARGUMENTS]`.

Unless SCRATCH is empty, the script is first confined to the two folders, and gets an overlay for its other writes.
This module leaves it to the script to import accelerate, since a script may set variables that libraries read on
import.
"""

import importlib.util
import multiprocessing.spawn
import os
import runpy
import signal
import socket
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType


# Compilers write below these folders, and native code reads the result, so they cannot go through the overlay.
_NATIVE_FOLDERS = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "CUDA_CACHE_PATH",
    "HF_MODULES_CACHE",
)
# These keep the programs that the script starts, and the Hub's native downloader, from writes that would be stopped.
_FEWER_WRITES = {"PYTHONDONTWRITEBYTECODE": "1", "GIT_OPTIONAL_LOCKS": "0", "HF_HUB_DISABLE_XET": "1"}


def _sibling(name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, Path(__file__).with_name(f"{name}.py"))
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _end_with_parent(connection: socket.socket) -> None:
    """The parent never sends anything on `connection`, which closes when the parent ends in any way."""
    connection.recv(1)
    os.killpg(0, signal.SIGKILL)


def _pin_variables(values: dict[str, str]) -> None:
    """Sets variables of the environment, in such a way that the script cannot set them to anything else."""

    class Pinned(type(os.environ)):  # type: ignore[misc]
        def __setitem__(self, name: str, value: str) -> None:
            # torch gives each GPU a folder of its own below the one that it finds.
            is_below = name in values and str(value).startswith(f"{values[name]}/")
            super().__setitem__(name, value if is_below else values.get(name, value))

    os.environ.update(values)
    os.environ.__class__ = Pinned


class _WorkerSetUp:
    """Calls `redirect_writes` in the process that unpickles it, by running this file there."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self._globals = {"folder": folder, "scratch": scratch}

    def __reduce__(self) -> tuple:
        return runpy.run_path, (__file__, self._globals, "worker")


def redirect_writes(folder: Path, scratch: Path) -> None:
    """Leads the writes of this process, and of the workers that it starts with `multiprocessing`, to `scratch`."""
    _pin_variables(
        {**_FEWER_WRITES, "TMPDIR": str(scratch), **{name: str(scratch / name) for name in _NATIVE_FOLDERS}}
    )
    tempfile.tempdir = str(scratch)
    stop = _sibling("status").stop
    _sibling("overlay").Overlay(scratch, folder, lambda why: stop(folder, denial=why)).install()
    # A forked worker inherits all this. A spawned one unpickles its preparation data before it imports the script.
    prepare = multiprocessing.spawn.get_preparation_data
    vars(multiprocessing.spawn)["get_preparation_data"] = lambda name: {
        **prepare(name),
        "comm_bench": _WorkerSetUp(folder, scratch),
    }


def _after_step(optimizer: object, *_: object) -> None:
    resolve_name("accelerate.comm_hooks.features.bench.probe:process_probe")().after_step(optimizer)


def main() -> None:
    folder, scratch, descriptor, *command = sys.argv[1:]
    own, stop, listeners = Path(folder), _sibling("status").stop, []
    connection = socket.socket(fileno=int(descriptor))
    try:
        # This comes first, because the kernel confines no thread that runs already.
        listeners += [_sibling("sandbox").confine([folder, scratch])] if scratch else []
    except OSError as error:
        stop(own, unconfined=str(error))
    socket.send_fds(connection, [b"."], listeners)
    for listener in listeners:
        os.close(listener)
    threading.Thread(target=_end_with_parent, args=[connection], daemon=True).start()
    is_module = command[0] == "-m"
    sys.argv = command[is_module:]
    home = Path.cwd() if is_module else Path(sys.argv[0]).resolve().parent
    if scratch:
        redirect_writes(own, Path(scratch))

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
elif __name__ == "worker":
    redirect_writes(globals()["folder"], globals()["scratch"])
