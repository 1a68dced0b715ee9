"""Closes things when their owner is collected, or when the process ends."""

import multiprocessing.util
import time
import weakref
from collections.abc import Callable
from functools import cache

import torch.distributed as dist

from .torch_internals import all_groups


def at_exit(callback: Callable[[], None], priority: int) -> multiprocessing.util.Finalize:
    """Runs `callback` at exit, higher priorities first. Unlike `atexit`, it works in a forked rank too."""
    return multiprocessing.util.Finalize(None, callback, exitpriority=priority)


def close_with(owner: object, close: Callable[[], None]) -> Callable[[], object]:
    """
    Calls `close` once: when the returned function is called, when `owner` is collected, or at exit, before any rank
    lingers for its peers.
    """
    return weakref.finalize(owner, at_exit(close, priority=1))


class _PauseAtExit:
    def __init__(self) -> None:
        self.is_needed = False
        at_exit(self._run, priority=-1)

    def look_for_gloo(self) -> None:
        self.is_needed |= any("gloo" in dist.get_backend_config(group) for group in all_groups())

    def _run(self) -> None:
        self.look_for_gloo()
        if self.is_needed:
            time.sleep(0.05)


_pause_at_exit = cache(_PauseAtExit)


def let_gloo_finish_at_exit(has_private_group: bool = False) -> None:
    """
    Pauses at exit if a gloo group exists now or then, so that its threads can free the tensors of the last collective.
    That takes the GIL, and a thread that asks for it once Python is shutting down aborts the process. torch has no way
    to wait for them.
    """
    _pause_at_exit().is_needed |= has_private_group
    _pause_at_exit().look_for_gloo()
