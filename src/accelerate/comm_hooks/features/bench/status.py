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
    Returns what the script that `comm-bench` is timing has last reported, from the JSON file "status" in `folder`. The
    dict is empty at first, and later has one of these keys:

    - `progress`: the name of the configuration that is being timed, the number of finished configurations, and the
      number of all configurations.
    - `results`: the measurements of `Comparison.run`.
    - `refusal`: a message that says why the script cannot be timed.
    - `denial`: a description of a write that could not be redirected to a throwaway copy of the file.
    - `unconfined`: the reason why the kernel cannot protect the user's files.
    - `has_crashed`: true if the script, or the replay of its training step with no communication hook, has raised an
      exception.
    """
    return json.loads((folder / "status").read_text())


def write_status(folder: Path, **status: object) -> None:
    """
    Reports `status` to the parent `comm-bench` process, by writing it as JSON to the file "status" in `folder`.

    The earlier status is replaced atomically, so that a reader never sees half a file.
    """
    (draft := folder / f"draft {threading.get_native_id()}").write_text(json.dumps(status))
    draft.replace(folder / "status")


def report_and_wait_for_kill(folder: Path, **status: object) -> NoReturn:
    """
    Writes `status` as JSON to the file "status" in `folder`, which the parent `comm-bench` process polls. Then blocks
    the calling thread until the parent kills this process.

    Raising or exiting would run the script's `except`, `finally` and `atexit` code, which may save a checkpoint.
    """
    sys.stdout.flush()
    write_status(folder, **status)
    while True:
        threading.Event().wait()
