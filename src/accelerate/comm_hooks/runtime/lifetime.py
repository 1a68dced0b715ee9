"""Closes things when their owner is collected, or when the process ends."""

import multiprocessing.util
import weakref
from collections.abc import Callable


def at_exit(callback: Callable[[], None], priority: int) -> multiprocessing.util.Finalize:
    """Runs `callback` at exit, higher priorities first. Unlike `atexit`, it works in a forked rank too."""
    return multiprocessing.util.Finalize(None, callback, exitpriority=priority)


def close_with(owner: object, close: Callable[[], None]) -> None:
    """Calls `close` once: when `owner` is collected, or at exit, before any rank lingers for its peers."""
    weakref.finalize(owner, at_exit(close, priority=1))
