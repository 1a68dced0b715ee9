"""
The status file, through which the script's process reports its progress and its outcome to `comm-bench`.

`bootstrap.py` loads this module before accelerate is imported, so it may import only the standard library.
"""

import json
import sys
import threading
from pathlib import Path
from typing import NoReturn


def read_status(folder: Path) -> dict:
    """
    Returns the latest status that was written to `folder`. The status is empty at first, and later has one key:

    - `progress`: the name of the row that is being timed, the number of finished rows, and the number of all rows.
    - `results`: the measurements of `Comparison.run`.
    - `refusal`: a message that says why the script cannot be timed.
    - `denial`: a description of a write that the overlay could not redirect to the scratch folder.
    - `unconfined`: the reason why the kernel cannot protect the user's files.
    - `has_crashed`: true if the script, or the replay with no hook, has raised an exception.
    """
    return json.loads((folder / "status").read_text())


def write_status(folder: Path, **status: object) -> None:
    """Replaces the status file in `folder` with `status`, atomically, so that a reader never sees half a file."""
    (draft := folder / f"draft {threading.get_native_id()}").write_text(json.dumps(status))
    draft.replace(folder / "status")


def report_and_wait_for_kill(folder: Path, **status: object) -> NoReturn:
    """
    Writes `status` to the status file, and then blocks the calling thread until `comm-bench` kills the process.

    Raising or exiting would run the script's `except`, `finally` and `atexit` code, which may save a checkpoint.
    """
    sys.stdout.flush()
    write_status(folder, **status)
    while True:
        threading.Event().wait()
