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


def is_crashing() -> bool:
    """Whether an exception is ending the process."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    return error is not None and not (isinstance(error, SystemExit) and not error.code)
