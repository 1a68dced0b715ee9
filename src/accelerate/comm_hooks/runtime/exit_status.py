"""
Finds out, in an exit handler, whether the process is ending with a failing status.

Python shows such a handler an uncaught exception, but never the code of a `SystemExit`. So a forked copy of the
process goes on to the C library's `exit`, with nothing left to clean up on its way, and we read its status.
"""

import atexit
import ctypes
import gc
import os
import signal
import sys
import time
import warnings
from contextlib import suppress
from functools import cache
from typing import NoReturn


_PROBE_SECONDS = 10


def last_error() -> BaseException | None:
    """The last exception that the interpreter printed as uncaught."""
    return getattr(sys, "last_value", None)


def is_crashing(earlier: BaseException | None) -> bool:
    """Whether an exception is ending the process. `earlier` is a `last_error` that it survived, as in a notebook."""
    error = sys.exc_info()[1] or last_error()
    return error not in (None, earlier) and not (isinstance(error, SystemExit) and not error.code)


@cache
def has_failing_status() -> bool:
    """Whether the interpreter is about to exit with a status other than 0. `False` where that cannot be told."""
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
    # Under `multiprocessing`, handlers are called from Python code, and `is_crashing` sees the `SystemExit` itself.
    if frame.f_code.co_name != "_exit_function":
        return False
    # From 3.14, the copy could not cancel the other exit handlers.
    if sys.platform != "linux" or sys.version_info >= (3, 14):
        return False
    try:
        libc = ctypes.CDLL(None)
        libc.on_exit.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
        with warnings.catch_warnings(action="ignore"):
            copy = os.fork()
    except (AttributeError, OSError, RuntimeError):
        return False
    if copy == 0:
        _run_to_exit(libc)
    deadline = time.monotonic() + _PROBE_SECONDS
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if (ended := os.waitpid(copy, os.WNOHANG))[0]:
                return os.waitstatus_to_exitcode(ended[1]) > 0
            time.sleep(0.01)
        os.kill(copy, signal.SIGKILL)
    return False


def _run_to_exit(libc: ctypes.CDLL) -> NoReturn:
    """Lets the copy finish, with no handler, destructor or flush that could touch what the original still uses."""
    gc.unfreeze()
    objects = gc.get_objects()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([objects, gc.get_referents(*objects)]))
    gc.freeze()
    sys.stdout = sys.stderr = None
    os.closerange(0, os.sysconf("SC_OPEN_MAX"))
    atexit._clear()
    # The first of the C library's handlers to run, and it is called with the status.
    libc.on_exit(libc._exit, None)
    # Leaves the handler that we are in. The interpreter ignores it, and keeps the status that it had.
    raise SystemExit
