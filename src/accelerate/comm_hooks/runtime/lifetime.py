"""Closes things when their owner is collected, or when the process ends."""

import multiprocessing.util
import sys
import weakref
from collections.abc import Callable


def at_exit(callback: Callable[[], None], priority: int) -> multiprocessing.util.Finalize:
    """Runs `callback` at exit, higher priorities first. Unlike `atexit`, it works in a forked rank too."""
    return multiprocessing.util.Finalize(None, callback, exitpriority=priority)


def close_with(owner: object, close: Callable[[], None]) -> None:
    """Calls `close` once: when `owner` is collected, or at exit, before any rank lingers for its peers."""
    weakref.finalize(owner, at_exit(close, priority=1))


def last_error() -> BaseException | None:
    """The last exception that the interpreter printed as uncaught."""
    return getattr(sys, "last_value", None)


def is_crashing(earlier: BaseException | None) -> bool:
    """Whether an exception is ending the process. `earlier` is a `last_error` that it survived, as in a notebook."""
    error = sys.exc_info()[1] or last_error()
    return error not in (None, earlier) and not (isinstance(error, SystemExit) and not error.code)
