"""Closes things when their owner is collected, or when the process ends."""

import multiprocessing.util
import time
import weakref
from collections.abc import Callable
from functools import cache


def at_exit(callback: Callable[[], None], priority: int) -> multiprocessing.util.Finalize:
    """Runs `callback` at exit, higher priorities first. Unlike `atexit`, it works in a forked rank too."""
    return multiprocessing.util.Finalize(None, callback, exitpriority=priority)


def close_with(owner: object, close: Callable[[], None]) -> Callable[[], object]:
    """
    Calls `close` once: when the returned function is called, when `owner` is collected, or at exit, before any rank
    lingers for its peers.
    """
    return weakref.finalize(owner, at_exit(close, priority=1))


@cache
def let_gloo_finish_at_exit() -> None:
    """
    Pauses at exit, so that gloo's threads can free the tensors of the last collective. That takes the GIL, and a
    thread that asks for it once Python is shutting down aborts the process. torch has no way to wait for them.
    """
    at_exit(lambda: time.sleep(0.05), priority=-1)
