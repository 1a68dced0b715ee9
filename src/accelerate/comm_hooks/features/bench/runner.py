"""Starts the user's script on every rank together, and kills it on all once it has been timed or one has failed."""

import getpass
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

from . import FOLDER_VARIABLE
from .rows import Plan
from .status import read_status, write_status


_POLL_SECONDS = 0.2
_SHOWN_BYTES = 3000
# Trackers that write through a server or a process of their own, where the overlay cannot follow.
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}
_TOO_SOON = (
    "The script ended without a whole optimizer step on models from `Accelerator.prepare`. Call that, and train."
)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


@contextmanager
def _started(command: Sequence[str], port: str, folder: Path, scratch: Path) -> Iterator[subprocess.Popen]:
    """Ends with SIGKILL, since a script may save on any other signal."""
    environment = {
        # Its default lies in the temporary folder, which the script gets a new one of.
        "TORCHINDUCTOR_CACHE_DIR": f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}",
        **{name: value for name, value in os.environ.items() if name not in ("MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID")},
        **_TRACKERS_OFF,
        **{"MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": "False"},
        **{"TMPDIR": str(scratch), FOLDER_VARIABLE: str(folder)},
    }
    theirs, ours = os.pipe()
    words = [sys.executable, "-uBP", *map(str, (Path(__file__).with_name("bootstrap.py"), folder, scratch, theirs))]
    scratch.mkdir(0o700, exist_ok=True)
    with open(theirs), open(ours, "w"), open(folder / "output", "w") as output:
        streams: dict = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, "pass_fds": [theirs]}
        process = subprocess.Popen([*words, *command], env=environment, start_new_session=True, **streams)
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            shutil.rmtree(scratch, ignore_errors=True)


def _tail(folder: Path) -> str:
    with open(folder / "output", "rb") as output:
        output.seek(max(output.seek(0, os.SEEK_END) - _SHOWN_BYTES, 0))
        return output.read().decode(errors="replace").strip()


def _failure(status: dict, code: int | None, rank: int, folder: Path) -> str | None:
    if status.get("has_crashed") or code:
        how = f", with status {code}" if code else ""
        return f"The script failed on rank {rank}{how}. Its output ends:\n{_tail(folder)}"
    return status.get("refusal") or (_TOO_SOON if code == 0 else None)


def run_script(command: Sequence[str], plan: Plan, store: dist.Store, rank: int, size: int, show: Callable) -> dict:
    """
    Returns the results of `Comparison.run`, or raises the same `ValueError` on every rank.

    Args:
        command: What follows `python`.
        show: Takes the name of the row that is being timed, the rows done, and the rows in all.
    """
    if rank == 0:
        store.set("start", f"{_free_port()} comm-bench-{secrets.token_hex(8)}")
    port, scratch = store.get("start").decode().split()
    with tempfile.TemporaryDirectory() as name:
        write_status(folder := Path(name).resolve())
        (folder / "plan").write_text(json.dumps(plan))
        with _started(command, port, folder, folder.with_name(scratch)) as process:
            while not (store.check(["failed"]) or store.check([f"done {each}" for each in range(size)])):
                time.sleep(_POLL_SECONDS)
                code, status = process.poll(), read_status(folder)
                if "results" in status:
                    store.set(f"done {rank}", "")
                elif failure := _failure(status, code, rank, folder):
                    # The first failure is the one that is kept.
                    store.compare_set("failed", "", failure)
                elif "progress" in status:
                    show(*status["progress"])
        if store.check(["failed"]):
            raise ValueError(store.get("failed").decode())
        return read_status(folder)["results"]
