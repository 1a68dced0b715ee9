"""Starts the user's script on every rank together, and ends it on all when one has failed."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist

from ....config.environment import read_environment, write_environment
from ....config.settings import ENVIRONMENT, merge
from .messages import Plan, Status


_POLL_SECONDS = 0.2
_SHOWN_BYTES = 3000


class ScriptError(ValueError):
    """The script could not be timed. The first line says why, and the rest is the end of its output."""


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def _environment(plan: Plan, port: str) -> dict[str, str]:
    """This rank's, with the plan's hook and a store of its own. The report is what measures a model without a hook."""
    environment = {**os.environ, "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": "False"}
    given = merge(read_environment(environment))
    kept = {name: given[name][0] for name in ("bucket_cap_mb", "shard_optimizer") if name in given}
    fields = {**kept, "comm_hook": plan.hook, "comm_state_option": plan.options, "comm_report": True}
    write_environment({ENVIRONMENT: fields}, environment)
    return environment


@contextmanager
def _started(command: Sequence[str], environment: Mapping[str, str], folder: Path) -> Iterator[subprocess.Popen]:
    """Ends with SIGKILL, since a script may save on any other signal."""
    theirs, ours = os.pipe()
    words = [sys.executable, "-u", str(Path(__file__).with_name("bootstrap.py")), str(folder), str(theirs), *command]
    with open(theirs), open(ours, "w"), open(folder / "output", "w") as output:
        streams: dict = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, "pass_fds": [theirs]}
        process = subprocess.Popen(words, env=environment, start_new_session=True, **streams)
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _tail(folder: Path) -> str:
    with open(folder / "output", "rb") as output:
        output.seek(max(output.seek(0, os.SEEK_END) - _SHOWN_BYTES, 0))
        return output.read().decode(errors="replace").strip()


def _ended_too_soon(plan: Plan, step: int) -> str:
    if not step:
        return (
            "The script ended without an optimizer step on a model from `Accelerator.prepare`. Call that, and train."
        )
    return (
        f"The script ran to its end after {step} optimizer steps, too soon to time {plan.steps} after the warm-up. "
        "Make it train for longer, or lower `--steps`."
    )


class ScriptRunner:
    """
    One rank's part. All ranks must make the same calls.

    Args:
        command: What follows `python`.
    """

    def __init__(self, command: Sequence[str], store: dist.Store, rank: int, size: int) -> None:
        self._command = command
        self._store = store
        self._rank = rank
        self._size = size
        self._runs = 0

    def run(self, plan: Plan, show_step: Callable[[int], None]) -> Status:
        """Returns a status with a row, or raises the same `ScriptError` on every rank."""
        self._runs += 1
        store = dist.PrefixStore(f"run {self._runs}", self._store)
        if self._rank == 0:
            store.set("port", str(_free_port()))
        environment, has_reported = _environment(plan, store.get("port").decode()), False
        with tempfile.TemporaryDirectory() as name:
            plan.write(folder := Path(name))
            Status().write(folder)
            with _started(self._command, environment, folder) as process:
                # A script that is ending is left to do so, as it may be saving.
                while store.add("over", 0) < self._size and not store.check(["failed"]):
                    time.sleep(_POLL_SECONDS)
                    code, status = process.poll(), Status.read(folder)
                    show_step(status.step)
                    has_reported = has_reported or self._report(store, plan, status, code, folder)
        for key in ("ended", "failed"):
            if store.check([key]):
                raise ScriptError(json.loads(store.get(key)))
        return status

    def _report(self, store: dist.Store, plan: Plan, status: Status, code: int | None, folder: Path) -> bool:
        """Tells the other ranks if this one's script is over. The first failure is the one that is kept."""
        if status.refusal:
            store.compare_set("failed", "", json.dumps(status.refusal))
        elif status.has_crashed or code:
            how = f"with status {code}" if code else f"after {status.step} optimizer steps"
            message = f"The script failed on rank {self._rank}, {how}. Its output ends:\n{_tail(folder)}"
            store.compare_set("failed", "", json.dumps(message))
        elif code == 0:
            store.compare_set("ended", "", json.dumps(_ended_too_soon(plan, status.step)))
        elif status.row is None:
            return False
        store.add("over", 1)
        return True
