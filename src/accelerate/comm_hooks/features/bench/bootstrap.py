"""
The entry point of the process that runs the user's script for `comm-bench`. `runner.py` starts it as:

    python -P bootstrap.py FOLDER SCRATCH SOCKET [-m] SCRIPT [ARGUMENTS]

FOLDER holds the plan (which hooks to time) and the status file, in which this process reports its progress and
results. SOCKET is the descriptor of a socket that leads to the parent process. Unless SCRATCH is the empty string, the
kernel lets the script write only in FOLDER and SCRATCH, apart from devices, `/proc` and new files in `/dev/shm`.
`overlay.py` then redirects the other writes of the script's Python code to copies in SCRATCH.

This module does not import accelerate before the script does, because a script may first set environment variables
that libraries read on import.
"""

import importlib.util
import multiprocessing.spawn
import os
import runpy
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING


if TYPE_CHECKING:
    from torch.optim import Optimizer


# These variables name caches of compiled or generated code. Compilers and native loaders bypass the overlay, so each
# cache is pointed at a real folder inside the scratch folder.
_COMPILER_CACHE_VARIABLES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "CUDA_CACHE_PATH",
    "HF_MODULES_CACHE",
)
# These variables keep child programs, and the Hub's native downloader, from trying writes that the sandbox blocks.
_VARIABLES_THAT_AVOID_WRITES = {"PYTHONDONTWRITEBYTECODE": "1", "GIT_OPTIONAL_LOCKS": "0", "HF_HUB_DISABLE_XET": "1"}


def _load_sibling_module(name: str) -> ModuleType:
    """Loads the file `name`.py from this file's folder, without importing the `accelerate` package around it."""
    spec = importlib.util.spec_from_file_location(name, Path(__file__).with_name(f"{name}.py"))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _kill_group_when_parent_ends(connection: socket.socket) -> None:
    """
    Blocks until the parent process ends, and then kills this process and the rest of its process group.

    The parent never sends anything on `connection`, so `recv` returns only when the parent's end closes. That happens
    however the parent ends, even by SIGKILL.
    """
    connection.recv(1)
    os.killpg(0, signal.SIGKILL)


def _pin_variables(values: dict[str, str]) -> None:
    """
    Sets environment variables, and makes later assignments through `os.environ` leave them at these values.

    The one exception is a new value that is a path below the pinned value. Such an assignment takes effect.
    """

    class Pinned(type(os.environ)):  # type: ignore[misc]
        def __setitem__(self, name: str, value: str) -> None:
            # Subfolders are allowed, because torch gives each GPU a subfolder of the cache that the variable names.
            is_below = name in values and str(value).startswith(f"{values[name]}/")
            super().__setitem__(name, value if is_below else values.get(name, value))

    os.environ.update(values)
    os.environ.__class__ = Pinned


class _WorkerSetUp:
    """
    Makes a spawned `multiprocessing` worker send its file writes to the folder `scratch`, as its parent does under
    `comm-bench`. Unpickling this object in the worker calls `redirect_writes(folder, scratch)` there.

    Unpickling runs this file with `__name__` set to "worker", and the file's last lines then make that call. `folder`
    holds `comm-bench`'s status file, and writes there are not redirected.
    """

    def __init__(self, folder: Path, scratch: Path) -> None:
        self._globals = {"folder": folder, "scratch": scratch}

    def __reduce__(self) -> tuple:
        return runpy.run_path, (__file__, self._globals, "worker")


def redirect_writes(folder: Path, scratch: Path) -> None:
    """
    Sends the file writes of this process and of its `multiprocessing` workers to the throwaway folder `scratch`, so
    that a script that `comm-bench` times can run without changing the user's files.

    Environment variables point temporary files and compiler caches at `scratch`. Python's file functions, such as
    `open` and `os.rename`, are wrapped so that they change a copy in `scratch` in place of the real file. Other
    programs and most native code bypass these wrappers.

    Writes to `/dev` (except `/dev/shm`), `/proc`, `/sys` and `folder` are not redirected. `folder` is where this
    process reports its results to `comm-bench`. Call this function before the script is imported.
    """
    _pin_variables(
        {
            **_VARIABLES_THAT_AVOID_WRITES,
            "TMPDIR": str(scratch),
            **{name: str(scratch / name) for name in _COMPILER_CACHE_VARIABLES},
        }
    )
    report_and_wait_for_kill = _load_sibling_module("status").report_and_wait_for_kill
    overlay = _load_sibling_module("overlay").Overlay(
        scratch, folder, lambda why: report_and_wait_for_kill(folder, denial=why)
    )
    overlay.install()
    # A forked worker inherits the overlay, but a spawned worker starts afresh. It unpickles its preparation data
    # before it imports the script, so an extra entry in that data can install the overlay in time.
    prepare = multiprocessing.spawn.get_preparation_data
    vars(multiprocessing.spawn)["get_preparation_data"] = lambda name: {
        **prepare(name),
        "comm_bench": _WorkerSetUp(folder, scratch),
    }


def _after_step(optimizer: "Optimizer", *_: object) -> None:
    """
    Passes a step of `optimizer` to `comm-bench`'s recording of the script. torch calls this after every optimizer's
    step.

    If that completes the recorded training step, the benchmark runs inside this call, and the call never returns.
    """
    # The import is local because the script must be the first to import accelerate. It is absolute because this file
    # is run by its path, outside any package.
    from accelerate.comm_hooks.features.bench.probe import process_probe

    process_probe().after_step(optimizer)


def main() -> None:
    """
    Runs the user's script as `__main__` for `comm-bench`, with a hook that reports each optimizer step to the
    recording.

    `sys.argv[1:]` is `FOLDER SCRATCH SOCKET [-m] SCRIPT [ARGUMENTS]`: the folder for the status file, a throwaway
    folder, the descriptor of a socket to the parent process, and the script's command line. Unless SCRATCH is empty,
    the kernel first blocks changes to the user's files, and Python's writes are redirected to SCRATCH. If the blocking
    cannot be set up or the script raises, this reports the failure in the status file and waits to be killed.
    """
    folder, scratch, descriptor, *command = sys.argv[1:]
    report_and_wait_for_kill = _load_sibling_module("status").report_and_wait_for_kill
    status_folder = Path(folder)
    listeners = []
    connection = socket.socket(fileno=int(descriptor))
    try:
        # This must come before any thread is started, because the kernel does not confine threads that already run.
        if scratch:
            listeners.append(_load_sibling_module("sandbox").confine([folder, scratch]))
    except OSError as error:
        report_and_wait_for_kill(status_folder, unconfined=str(error))
    # The parent's `WriteGuard` answers the system calls that the kernel pauses, and needs the listener for that.
    socket.send_fds(connection, [b"."], listeners)
    for listener in listeners:
        os.close(listener)
    threading.Thread(target=_kill_group_when_parent_ends, args=[connection], daemon=True).start()
    is_module = command[0] == "-m"
    sys.argv = command[1:] if is_module else command
    # This is the folder that Python would put first on `sys.path` if it ran the script directly.
    import_folder = Path.cwd() if is_module else Path(sys.argv[0]).resolve().parent
    if scratch:
        redirect_writes(status_folder, Path(scratch))

    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))
    sys.path.insert(0, str(import_folder))
    try:
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception:
        # Exiting would make the other ranks fail too, and their errors might be mistaken for the cause.
        traceback.print_exc()
        report_and_wait_for_kill(status_folder, has_crashed=True)


if __name__ == "__main__":
    main()
elif __name__ == "worker":
    redirect_writes(globals()["folder"], globals()["scratch"])
