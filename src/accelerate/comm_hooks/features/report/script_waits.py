"""
Times the collectives that the script itself calls through accelerate, such as `gather` and `wait_for_everyone`.

No communication hook can shorten these calls, so the report of `--ddp_comm_report` lists their time separately.
"""

import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import torch

from ....utils import collective_timing
from ...runtime.clock import Timestamp, is_capturing


# The methods in which releases of Trainer gather the number of tokens in a batch.
_TOKEN_COUNTING_METHODS = ("_get_num_items_in_batch", "get_batch_samples")
_FRAMES_TO_CALLER = 8
# This bounds the memory, because an evaluation may call `gather` for hours without an optimizer step.
_MAX_CALLS = 2**12


class Call(NamedTuple):
    """
    The start and end of one collective that the script called through accelerate, such as `gather`.

    `counts_tokens` says whether transformers' Trainer made the call to count the tokens of a batch.
    """

    start: Timestamp
    end: Timestamp
    counts_tokens: bool


class ScriptWaits:
    """
    Records the start and end of each of accelerate's own collectives, such as `gather`, while this object exists.
    `--ddp_comm_report` shows this time separately from the wait for gradients.

    Direct calls of `torch.distributed` are not seen. Only the latest `_MAX_CALLS` calls are kept.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.calls: deque[Call] = deque(maxlen=_MAX_CALLS)
        _collectors.add(self)
        collective_timing.timers[:] = [_timed]

    def take(self) -> list[Call]:
        """
        Returns the timed collectives, such as calls of `gather`, that were recorded since the previous `take`, and
        forgets them.
        """
        return [self.calls.popleft() for _ in range(len(self.calls))]


_collectors: weakref.WeakSet[ScriptWaits] = weakref.WeakSet()
_threads_in_collective: set[int] = set()


def _is_count_of_tokens() -> bool:
    """
    Returns whether transformers' Trainer has called the current collective to count the tokens of a batch.

    It walks the call stack because nothing else can tell: Trainer calls the same `gather` as any script does, with an
    ordinary tensor.
    """
    callers = islice(traceback.walk_stack(sys._getframe()), _FRAMES_TO_CALLER)
    return any(frame.f_code.co_name in _TOKEN_COUNTING_METHODS for frame, _ in callers)


@contextmanager
def _timed() -> Iterator[None]:
    """
    Times the enclosed collective, such as accelerate's `gather`, and adds the timing to each `ScriptWaits`, the
    objects that collect these timings for `--ddp_comm_report`.

    A call is not recorded if it raises, if it is nested in another timed collective, or during the capture of a CUDA
    graph.
    """
    # One of accelerate's collectives may call another, and only the outer call is timed.
    if (thread := threading.get_ident()) in _threads_in_collective:
        yield
        return
    starts = {each: Timestamp(each.device) for each in list(_collectors) if not is_capturing(each.device)}
    counts_tokens = _is_count_of_tokens()
    _threads_in_collective.add(thread)
    try:
        yield
    finally:
        _threads_in_collective.discard(thread)
    for collector, start in starts.items():
        collector.calls.append(Call(start, Timestamp(collector.device), counts_tokens))
