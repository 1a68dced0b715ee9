"""The file in which a script tells `comm-bench` how far it is. `bootstrap.py` loads this module without accelerate."""

import json
import sys
import threading
from pathlib import Path
from typing import NoReturn


def read_status(folder: Path) -> dict:
    """It may hold `progress`, and in the end one of `results`, `refusal`, `denial`, `unconfined` and `has_crashed`."""
    return json.loads((folder / "status").read_text())


def write_status(folder: Path, **status: object) -> None:
    (draft := folder / f"draft {threading.get_native_id()}").write_text(json.dumps(status))
    draft.replace(folder / "status")


def stop(folder: Path, **status: object) -> NoReturn:
    """Reports, and waits to be killed. An exception or an exit would run the script's handlers."""
    sys.stdout.flush()
    write_status(folder, **status)
    while True:
        threading.Event().wait()
