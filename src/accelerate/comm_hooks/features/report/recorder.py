"""Cuts a training run into optimizer steps, whatever its loop looks like."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...handle import Handle
from ...runtime.clock import Timestamp, is_capturing
from ...runtime.stats import Wait
from .script_waits import Call, ScriptWaits


# A script's first steps allocate, compile, and rebuild DDP's buckets.
WARM_UP_STEPS = 3


class Step(NamedTuple):
    """
    From one optimizer step to the next, with all the backward passes between.

    Args:
        number: Counts from 1.
        wait: The seconds in which training waited for exchanges.
        overlap: The seconds before those waits in which the exchanges were under way already.
        link_bytes: What crossed the slowest link: from this machine to others, or else from this rank.
        script_wait: The seconds in the script's own collectives.
        token_wait: The part of that in which Trainer counted tokens.
        local_share: The share of its backward passes that were local steps.
    """

    number: int
    seconds: float
    wait: float
    bytes_sent: float
    syncs: float = 1
    overlap: float = 0
    link_bytes: float = 0
    script_wait: float = 0
    token_wait: float = 0
    local_share: float = 0


class _Pending(NamedTuple):
    number: int
    start: Timestamp
    end: Timestamp
    waits: list[Wait]
    calls: list[Call]
    bytes_sent: float
    link_bytes: float
    syncs: float
    local_share: float


class StepRecorder:
    """
    Listens to all optimizers. Of several, it follows the one that steps most often after gradients were averaged.

    Args:
        handles: Gives those of the models to measure.
        device: The one that they train on.
        on_step: Called at the end of each step, with those steps that the device has newly got through.

    Attributes:
        count: The steps so far. The first has no start, and so is never recorded.
    """

    def __init__(
        self, handles: Callable[[], Iterable[Handle]], device: torch.device, on_step: Callable[[list[Step]], None]
    ) -> None:
        self.count = 0
        self._script_waits = ScriptWaits(device)
        self._handles = handles
        self._on_step = on_step
        self._followed: Callable[[], Optimizer | None] = lambda: None
        # The other optimizers that have stepped since, each with the count of syncs when it did.
        self._others: weakref.WeakKeyDictionary[Optimizer, float] = weakref.WeakKeyDictionary()
        self._start: Timestamp | None = None
        self._pending: deque[_Pending] = deque()

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        return

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        handles = list(self._handles())
        if any(is_capturing(handle.device) for handle in handles):
            return
        syncs = sum(handle.meter.totals(reader=self)["steps"] for handle in handles)
        is_followed = self._followed() in (None, optimizer)
        if syncs and (is_followed or self._others.setdefault(optimizer, syncs) < syncs):
            self._followed = weakref.ref(optimizer)
            self._others.clear()
            self._end_step(handles)

    def _end_step(self, handles: list[Handle]) -> None:
        self.count += 1
        start, self._start = self._start, Timestamp(handles[0].device)
        totals = [handle.meter.totals(reset=True, reader=self) for handle in handles]
        waits = [wait for handle in handles for wait in handle.meter.take_waits(self)]
        calls = self._script_waits.take()
        if start is not None:
            sent = sum(total["bytes_within_node"] + total["bytes_between_nodes"] for total in totals)
            between = sum(total["bytes_between_nodes"] * _ranks_here(each) for total, each in zip(totals, handles))
            syncs = max(each["steps"] for each in totals)
            local = sum(each["local_steps"] for each in totals) / sum(each["steps"] for each in totals)
            self._pending.append(
                _Pending(self.count, start, self._start, waits, calls, sent, between or sent, syncs, local)
            )
        self._on_step(self.finished())

    def finished(self) -> list[Step]:
        """The steps that the device has got through since the last call. It never waits for the device."""
        steps = []
        while self._pending and self._pending[0].end.has_passed():
            number, start, end, waits, calls, sent, link_bytes, syncs, local = self._pending.popleft()
            wait = sum(each.end.seconds_since(each.start) for each in waits)
            overlap = sum(each.start.seconds_since(each.sending_since) for each in waits)
            in_calls = [(each.end.seconds_since(each.start), each.counts_tokens) for each in calls]
            script = sum(seconds for seconds, _ in in_calls)
            tokens = sum(seconds for seconds, counts_tokens in in_calls if counts_tokens)
            steps.append(
                Step(number, end.seconds_since(start), wait, sent, syncs, overlap, link_bytes, script, tokens, local)
            )
        return steps


def _ranks_here(handle: Handle) -> int:
    """The ranks that share the first machine's link, which is that of the rank that prints."""
    return len(handle.topology.nodes[0])
