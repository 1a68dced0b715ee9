"""Starts the user's script on every rank together, and kills it on all once it has been timed or one has failed."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist

from .rows import Plan
from .status import read_status, write_status
from .variables import FOLDER_VARIABLE
from .write_guard import WriteGuard


_POLL_SECONDS = 0.2
_SHOWN_BYTES = 3000
# Trackers that write through a server or a process of their own, which the sandbox would stop or cannot reach.
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}
_TOO_SOON = (
    "The script ended without a whole optimizer step on models from `Accelerator.prepare`. Call that, and train."
)
_WAYS_ON = (
    "To time a built-in transformer instead, leave the script out. To let the script change your files as "
    "`accelerate launch` would, until its first step, pass `--allow_writes`."
)
_DENIED = (
    "The script was stopped on rank {rank}, because {denial}. No file has changed. comm-bench lets the script's "
    "Python code write to a scratch copy of your files, but cannot do that for other programs or native code. "
    + _WAYS_ON
)
_NO_SANDBOX = (
    "The script was not started, because the kernel of rank {rank} cannot protect your files from it: {reason}. That "
    f"needs Linux 6.2 or later on x86-64 or AArch64, with Landlock and seccomp turned on. {_WAYS_ON}"
)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


@contextmanager
def _started(
    command: Sequence[str], port: str, folder: Path, scratch: Path, is_confined: bool
) -> Iterator[tuple[subprocess.Popen, WriteGuard]]:
    """Starts the script, and in the end kills it with SIGKILL, since a script may save on any other signal."""
    environment = {
        **{name: value for name, value in os.environ.items() if name not in ("MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID")},
        **_TRACKERS_OFF,
        **{"MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": "False", FOLDER_VARIABLE: str(folder)},
    }
    ours, theirs = socket.socketpair()
    arguments = Path(__file__).with_name("bootstrap.py"), folder, scratch if is_confined else "", theirs.fileno()
    scratch.mkdir(0o700, exist_ok=True)
    with ours, theirs, open(folder / "output", "w") as output:
        guard = WriteGuard(ours, [folder, scratch])
        process = subprocess.Popen(
            [sys.executable, "-uP", *["-B"] * is_confined, *map(str, arguments), *command],
            env=environment,
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
        )
        try:
            yield process, guard
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            shutil.rmtree(scratch, ignore_errors=True)


def _tail(folder: Path) -> str:
    with open(folder / "output", "rb") as output:
        output.seek(max(output.seek(0, os.SEEK_END) - _SHOWN_BYTES, 0))
        return output.read().decode(errors="replace").strip()


def _failure(status: dict, code: int | None, rank: int, folder: Path, guard: WriteGuard) -> str | None:
    """Why the script cannot be timed, if that is known by now."""
    if denial := guard.denial or status.get("denial"):
        return _DENIED.format(rank=rank, denial=denial)
    if "unconfined" in status:
        return _NO_SANDBOX.format(rank=rank, reason=status["unconfined"])
    if status.get("has_crashed") or code:
        how = f", with status {code}" if code else ""
        failure = f"The script failed on rank {rank}{how}. Its output ends:\n{_tail(folder)}"
        if guard.last_optional:
            failure += f"\nA cause may be that {guard.last_optional}, which comm-bench has denied."
        return failure
    return status.get("refusal") or (_TOO_SOON if code == 0 else None)


def run_script(
    command: Sequence[str],
    plan: Plan,
    store: dist.Store,
    rank: int,
    size: int,
    show: Callable,
    is_confined: bool = True,
) -> dict:
    """
    Returns the results of `Comparison.run`, or raises the same `ValueError` on every rank.

    Args:
        command: What follows `python`.
        show: Takes the name of the row that is being timed, the rows done, and the rows in all.
        is_confined: Whether to keep the script from changing any file.
    """
    if rank == 0:
        store.set("start", f"{_free_port()} comm-bench-{secrets.token_hex(8)}")
    port, scratch = store.get("start").decode().split()
    with tempfile.TemporaryDirectory() as name:
        write_status(folder := Path(name).resolve())
        (folder / "plan").write_text(json.dumps(plan))
        with _started(command, port, folder, folder.with_name(scratch), is_confined) as (process, guard):
            while not (store.check(["failed"]) or store.check([f"done {each}" for each in range(size)])):
                time.sleep(_POLL_SECONDS)
                code, status = process.poll(), read_status(folder)
                if "results" in status and not guard.denial:
                    store.set(f"done {rank}", "")
                elif failure := _failure(status, code, rank, folder, guard):
                    # The first failure is the one that is kept.
                    store.compare_set("failed", "", failure)
                elif "progress" in status:
                    show(*status["progress"])
        if store.check(["failed"]):
            raise ValueError(store.get("failed").decode())
        return read_status(folder)["results"]
