"""Runs clean-up code when an object is garbage-collected, or when the process exits."""

import multiprocessing.util
import time
import weakref
from collections.abc import Callable
from functools import cache

import torch.distributed as dist

from .torch_internals import all_groups


def at_exit(callback: Callable[[], None], priority: int) -> multiprocessing.util.Finalize:
    """
    Registers `callback` to run when the process exits, and returns an object that can run or cancel the callback
    earlier.

    Callbacks with a higher `priority` run first. Unlike `atexit`, this also works in a rank that `multiprocessing` has
    forked.
    """
    return multiprocessing.util.Finalize(None, callback, exitpriority=priority)


def close_with(owner: object, close: Callable[[], None]) -> Callable[[], object]:
    """
    Arranges for `close` to be called exactly once, and returns a function that calls it early.

    Otherwise `close` is called when `owner` is garbage-collected, or at exit. At exit it runs before this rank starts
    to wait for other ranks that may still fetch its state for a checkpoint (see `StateServer`).
    """
    return weakref.finalize(owner, at_exit(close, priority=1))


class _PauseAtExit:
    """
    Sleeps for 50 ms at exit if the process has used gloo, so that gloo's threads can free their last tensors. A thread
    that does so while Python is shutting down aborts the process.
    """

    def __init__(self) -> None:
        self.is_needed = False
        at_exit(self._run, priority=-1)

    def look_for_gloo(self) -> None:
        """
        Sets `is_needed`, which makes the process sleep for 50 ms at exit, if any of torch's current process groups
        uses gloo.
        """
        self.is_needed |= any("gloo" in dist.get_backend_config(group) for group in all_groups())

    def _run(self) -> None:
        self.look_for_gloo()
        if self.is_needed:
            time.sleep(0.05)


_pause_at_exit = cache(_PauseAtExit)


def let_gloo_finish_at_exit(has_private_group: bool = False) -> None:
    """
    Makes the process sleep for 50 ms at exit, if a gloo group exists now or at exit. This prevents a crash during
    shutdown.

    gloo's threads free the tensors of the last collective in the background, for which they need the GIL. A thread
    that asks for the GIL while Python is shutting down aborts the process, and torch offers no way to wait for those
    threads.

    Args:
        has_private_group: Whether the caller opens a gloo group that is not in torch's registry of process groups, and
            that this function therefore cannot find.
    """
    _pause_at_exit().is_needed |= has_private_group
    _pause_at_exit().look_for_gloo()
