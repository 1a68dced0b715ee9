"""
Runs the user's script for `comm-bench` as a child process of each rank, and polls the script for results and failures.

The script is killed on all ranks once every rank has its results, or as soon as one rank has failed.
"""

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
_OUTPUT_TAIL_BYTES = 3000
# These variables turn off the experiment trackers that write through a server or a helper process. The sandbox would
# block such a process, and has no control over a server.
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}
_MISSING_FILE = (
    "If the script itself has made the missing file, the cause is comm-bench. New files exist only in a scratch copy, "
    "which other programs and most native code do not see. Make the file in an ordinary run first, or pass "
    "`--allow_writes`."
)
_ENDED_WITHOUT_A_STEP = (
    "The script ended without a whole optimizer step on models from `Accelerator.prepare`. Call that, and train."
)
_ALTERNATIVES = (
    "To time a built-in transformer instead, leave the script out. To let the script change your files as "
    "`accelerate launch` would, until its first step, pass `--allow_writes`."
)
_DENIED = (
    "The script was stopped on rank {rank}, because {denial}. No file has changed. comm-bench lets the script's "
    "Python code write to a scratch copy of your files, but cannot do that for other programs or native code. "
    + _ALTERNATIVES
)
_NO_SANDBOX = (
    "The script was not started, because the kernel of rank {rank} cannot protect your files from it: {reason}. That "
    f"needs Linux 6.2 or later on x86-64 or AArch64, with Landlock and seccomp turned on. {_ALTERNATIVES}"
)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


@contextmanager
def _running_script(
    command: Sequence[str], port: str, folder: Path, scratch: Path, is_confined: bool
) -> Iterator[tuple[subprocess.Popen, WriteGuard]]:
    """
    Starts the script that `comm-bench` times, through `bootstrap.py`. Yields the script's process, and the
    `WriteGuard` that blocks the script's changes to the user's files if `is_confined` is true.

    On leaving the block, kills the script's process group and deletes `scratch`. The signal is SIGKILL, because a
    script may save a checkpoint on any other signal.

    Args:
        command: The script and its arguments, as they would follow `python`.
        port: The `MASTER_PORT` on which the scripts of all ranks meet.
        folder: The folder that holds the list of hooks to time, and receives the script's status file and printed
            output.
        scratch: The throwaway folder that receives the script's file writes if `is_confined` is true.
        is_confined: Whether to keep the script from changing the user's files.
    """
    environment = {
        **{name: value for name, value in os.environ.items() if name not in ("MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID")},
        **_TRACKERS_OFF,
        **{"MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": "False", FOLDER_VARIABLE: str(folder)},
    }
    parent_end, child_end = socket.socketpair()
    arguments = Path(__file__).with_name("bootstrap.py"), folder, scratch if is_confined else "", child_end.fileno()
    # -u leaves the output unbuffered, -P keeps this package's folder off `sys.path`, and -B writes no bytecode.
    python_flags = ["-uP", "-B"] if is_confined else ["-uP"]
    scratch.mkdir(0o700, exist_ok=True)
    with parent_end, child_end, open(folder / "output", "w") as output:
        guard = WriteGuard(parent_end, [folder, scratch])
        process = subprocess.Popen(
            [sys.executable, *python_flags, *map(str, arguments), *command],
            env=environment,
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[child_end.fileno()],
        )
        try:
            yield process, guard
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            shutil.rmtree(scratch, ignore_errors=True)


def _output_tail(folder: Path) -> str:
    """
    Returns the last 3,000 bytes that the benchmarked script has printed, for an error message. The script's stdout and
    stderr go to the file "output" in `folder`.
    """
    with open(folder / "output", "rb") as output:
        output.seek(max(output.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES, 0))
        return output.read().decode(errors="replace").strip()


def _failure_message(
    status: dict, exit_code: int | None, rank: int, folder: Path, guard: WriteGuard, is_confined: bool
) -> str | None:
    """
    Returns a message that says why `comm-bench` cannot time this rank's script, or `None` if nothing has gone wrong so
    far.

    `status` is what the script's process has last reported. `exit_code` is `None` while the script still runs.
    `folder` holds the script's printed output, and `guard` knows which of the script's file writes were blocked.
    `is_confined` says whether the script's new files go to a scratch folder.
    """
    if denial := guard.denial or status.get("denial"):
        return _DENIED.format(rank=rank, denial=denial)
    if "unconfined" in status:
        return _NO_SANDBOX.format(rank=rank, reason=status["unconfined"])
    if status.get("has_crashed") or exit_code:
        how = f", with status {exit_code}" if exit_code else ""
        failure = f"The script failed on rank {rank}{how}. Its output ends:\n{_output_tail(folder)}"
        if guard.last_optional:
            failure += f"\nA cause may be that {guard.last_optional}, which comm-bench has denied."
        elif is_confined and ("No such file" in failure or "FileNotFoundError" in failure):
            failure += f"\n{_MISSING_FILE}"
        return failure
    if refusal := status.get("refusal"):
        return refusal
    return _ENDED_WITHOUT_A_STEP if exit_code == 0 else None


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
    Runs a training script for `comm-bench` in a child process until all communication hooks are timed, and then kills
    the script. Returns this rank's results: a dict with the timings under "rows", and facts about the network and the
    script.

    Every rank must call this, and it blocks. If the script fails or cannot be timed on any rank, every rank raises a
    `ValueError` with the same message.

    Args:
        command: The script and its arguments, as they would follow `python`.
        plan: Which hooks to time, and for how long.
        store: A store that all ranks share. They use it to agree on a port and on when to stop.
        rank: This process's global rank.
        size: The number of ranks.
        show: Called repeatedly with the name of the configuration that is being timed, the number of finished
            configurations, and the number of all configurations.
        is_confined: Whether to keep the script from changing the user's files.
    """
    if rank == 0:
        # The scripts form their own process group, on a new port. The ranks of a machine share one scratch folder.
        store.set("start", f"{_free_port()} comm-bench-{secrets.token_hex(8)}")
    port, scratch = store.get("start").decode().split()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        write_status(folder)
        (folder / "plan").write_text(json.dumps(plan))
        with _running_script(command, port, folder, folder.with_name(scratch), is_confined) as (process, guard):
            while not (store.check(["failed"]) or store.check([f"done {each}" for each in range(size)])):
                time.sleep(_POLL_SECONDS)
                exit_code, status = process.poll(), read_status(folder)
                if "results" in status and not guard.denial:
                    store.set(f"done {rank}", "")
                elif failure := _failure_message(status, exit_code, rank, folder, guard, is_confined):
                    # Only the first failure is stored, because later failures are likely to be its consequences.
                    store.compare_set("failed", "", failure)
                elif "progress" in status:
                    show(*status["progress"])
        if store.check(["failed"]):
            raise ValueError(store.get("failed").decode())
        return read_status(folder)["results"]
