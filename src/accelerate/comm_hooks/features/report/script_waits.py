"""Times the collectives that the script itself calls through accelerate, such as `gather` and `wait_for_everyone`."""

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
_COUNTS_TOKENS = ("_get_num_items_in_batch", "get_batch_samples")
_FRAMES_TO_CALLER = 8
# An evaluation may gather for hours without a step.
_MOST_CALLS = 2**12


class Call(NamedTuple):
    start: Timestamp
    end: Timestamp
    counts_tokens: bool


class ScriptWaits:
    """Collects such calls for as long as this object exists."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.calls: deque[Call] = deque(maxlen=_MOST_CALLS)
        _collectors.add(self)
        collective_timing.timers[:] = [_timed]

    def take(self) -> list[Call]:
        """The calls since it was last asked."""
        return [self.calls.popleft() for _ in range(len(self.calls))]


_collectors: weakref.WeakSet[ScriptWaits] = weakref.WeakSet()
_threads_inside: set[int] = set()


def _is_count_of_tokens() -> bool:
    """Trainer's gather looks like any other, so only its caller can tell."""
    callers = islice(traceback.walk_stack(sys._getframe()), _FRAMES_TO_CALLER)
    return any(frame.f_code.co_name in _COUNTS_TOKENS for frame, _ in callers)


@contextmanager
def _timed() -> Iterator[None]:
    # One of accelerate's collectives may call another.
    if (thread := threading.get_ident()) in _threads_inside:
        yield
        return
    starts = {each: Timestamp(each.device) for each in list(_collectors) if not is_capturing(each.device)}
    counts_tokens = _is_count_of_tokens()
    _threads_inside.add(thread)
    try:
        yield
    finally:
        _threads_inside.discard(thread)
    for collector, start in starts.items():
        collector.calls.append(Call(start, Timestamp(collector.device), counts_tokens))
