"""Closes things when their owner is collected, or when the process ends."""

import multiprocessing.util
import sys
import weakref
from collections.abc import Callable
from typing import Any


def at_exit(callback: Callable[[], None], priority: int) -> Any:
    """Higher priorities run first. Unlike `atexit`, this also runs in a forked rank, and never in a forked worker."""
    return multiprocessing.util.Finalize(None, callback, exitpriority=priority)


def close_with(owner: object, close: Callable[[], None]) -> None:
    """Calls `close` once: when `owner` is collected, or at exit, before any rank lingers for its peers."""
    weakref.finalize(owner, at_exit(close, priority=1))


def last_error() -> BaseException | None:
    return getattr(sys, "last_value", None)


def is_crashing(earlier: BaseException | None) -> bool:
    """Whether an exception is ending the process. `earlier` is a `last_error` that it survived, as in a notebook."""
    error = sys.exc_info()[1] or last_error()
    return error not in (None, earlier) and not (isinstance(error, SystemExit) and not error.code)
