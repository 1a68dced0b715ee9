"""
Runs in `accelerate launch`, and makes sure that a failed job ends on this machine. The *workers* are the ranks that
torchrun has started from the launcher.

torchrun can be left waiting in two ways: for a worker that is frozen, and for a store whose machine has lost power.
"""

import os
import threading
from contextlib import suppress
from typing import NoReturn

import psutil

from .connection import Connection
from .messages import print_message


# A rank that ends the job because of `stall_timeout` writes its message under this key of the store.
VERDICT_KEY = "verdict"
_POLL_SECONDS = 1
# How long a worker of a stalled job has to exit by itself, and how long torchrun has to notice a worker's exit.
_GRACE_SECONDS = 8


def workers() -> list[psutil.Process]:
    """Returns the child processes that torchrun has started from this launcher, which are this machine's ranks."""
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "TORCHELASTIC_RUN_ID" in child.environ():
                found.append(child)
    return found


def end_frozen_workers(connection: Connection, stopped: threading.Event) -> None:
    """
    Kills this machine's ranks that have not exited some seconds after `stall_timeout` has ended the job.

    This function runs on a thread of the launcher, and polls the job's `TCPStore` until `stopped` is set. When
    `stall_timeout` ends the job, each rank normally exits by itself. A rank that is frozen, or stuck while it holds
    the GIL, cannot exit, and the launcher would wait for that rank for ever.
    """
    seen = connection.read(VERDICT_KEY)
    while not stopped.wait(_POLL_SECONDS):
        if (message := connection.read(VERDICT_KEY)) != seen:
            # The ranks are listed before the wait, because torchrun may start new ranks during it.
            seen, old_workers = message, workers()
            stopped.wait(_GRACE_SECONDS)
            for worker in old_workers:
                with suppress(psutil.Error):
                    worker.kill()
                    print_message(
                        f"Killed process {worker.pid}, which did not answer when `stall_timeout` ended the job."
                    )


def exit_with_workers() -> NoReturn:
    """Kills this launcher's workers, if there are any, and exits the process at once with status 1."""
    for worker in workers():
        with suppress(psutil.Error):
            worker.kill()
    os._exit(1)


def _has_exited_unnoticed(worker: psutil.Process) -> bool:
    """Returns whether `worker` has exited, and torchrun has not yet collected its exit status."""
    with suppress(psutil.Error):
        return worker.status() == psutil.STATUS_ZOMBIE
    return False


def end_blocked_launcher(stopped: threading.Event) -> None:
    """
    Exits the launcher if torchrun has not noticed for some seconds that all workers have exited.

    This function runs on a thread of the launcher until `stopped` is set. torchrun normally looks at its workers ten
    times a second. Under the `c10d` rendezvous it also polls the job's store, and that call blocks for many minutes if
    the main machine has lost power. The function does not use the store.
    """
    known: list[psutil.Process] = []
    while not stopped.wait(_POLL_SECONDS):
        # A worker that has exited can no longer be recognised, so the workers are listed while they run.
        known = [worker for worker in known if worker.is_running()] or workers()
        # While one worker still runs, torchrun may be waiting for that worker to save a checkpoint and stop.
        have_exited = known and all(map(_has_exited_unnoticed, known))
        if have_exited and not stopped.wait(_GRACE_SECONDS) and all(map(_has_exited_unnoticed, known)):
            print_message("The ranks have exited, and the launcher is stuck waiting for the main machine. Exiting.")
            exit_with_workers()
