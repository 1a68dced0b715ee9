"""
Measures the duration, waiting time and traffic of each optimizer step for `--ddp_comm_report`, without any change to
the training loop.
"""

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


# The first steps are left out of timings, because they allocate memory, compile, and rebuild DDP's buckets.
WARM_UP_STEPS = 3


class Step(NamedTuple):
    """
    The measurements of one rank from one optimizer step to the next, including all backward passes in between.

    Args:
        number: The number of the step, counted from 1.
        seconds: The duration of the step.
        wait: The seconds in which training waited for gradients or weights to be transferred.
        bytes_sent: The bytes that this rank sent.
        syncs: The number of backward passes that ran outside `no_sync`. With several models, it is the highest count.
        overlap: The seconds for which the transfers had already been under way when the waits began.
        link_bytes: The bytes that crossed the slowest link. These are the bytes from this machine to other machines
            or, if there were none, the bytes that this rank sent.
        script_wait: The seconds in collectives that the script called itself, such as `gather`.
        token_wait: The part of `script_wait` in which transformers' Trainer gathered the number of tokens in a batch.
        local_share: The share of the backward passes that were local steps, which under `sync_every` skip the
            averaging of gradients between the model's replicas.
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


class _PendingStep(NamedTuple):
    """
    The raw counts and timestamps of a training step whose Python code has finished, but whose GPU work may not have.

    The timestamps cannot be read as seconds until the device has reached `end`. The record then becomes a `Step`.
    """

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
    Divides training into optimizer steps, and measures each step's duration, waiting time and bytes for
    `--ddp_comm_report`. Pass the recorder to `listen_to_steps`, so that it is told of every optimizer step.

    A step ends when an optimizer steps after gradients have been averaged. If the script has several optimizers, the
    recorder follows the optimizer that steps most often, so that an iteration is not counted twice.

    Args:
        handles: Returns a `Handle` for each model to measure. A `Handle` manages a model's hook and holds its
            statistics.
        device: The device on which the models train.
        on_step: Called at the end of each step with a list of newly measured steps. A GPU runs behind the host, so the
            list may be empty or hold earlier steps.

    Attributes:
        count: The number of steps so far. The first step is counted but not measured, because its start is unknown.
    """

    def __init__(
        self, handles: Callable[[], Iterable[Handle]], device: torch.device, on_step: Callable[[list[Step]], None]
    ) -> None:
        self.count = 0
        self._script_waits = ScriptWaits(device)
        self._handles = handles
        self._on_step = on_step
        self._followed_optimizer: Callable[[], Optimizer | None] = lambda: None
        # The other optimizers that have stepped during the current step. Each maps to the number of synchronized
        # backward passes at the time when it first did.
        self._other_optimizers: weakref.WeakKeyDictionary[Optimizer, float] = weakref.WeakKeyDictionary()
        self._start: Timestamp | None = None
        self._pending: deque[_PendingStep] = deque()

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        return

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """
        Ends the training step that is being measured, if gradients have been averaged during it and `optimizer` is the
        followed one. This is called after every optimizer's step, and does nothing while a CUDA graph is captured.

        Only one optimizer is followed, so that an iteration with several optimizers counts once. At first, that is the
        first optimizer to step after an averaging. Another optimizer becomes the followed one if it steps twice, with
        an averaging in between, while the followed optimizer does not step.
        """
        handles = list(self._handles())
        if any(is_capturing(handle.device) for handle in handles):
            return
        syncs = sum(handle.counters.totals(reader=self)["steps"] for handle in handles)
        is_followed = self._followed_optimizer() in (None, optimizer)
        if syncs and (is_followed or self._other_optimizers.setdefault(optimizer, syncs) < syncs):
            self._followed_optimizer = weakref.ref(optimizer)
            self._other_optimizers.clear()
            self._end_step(handles)

    def _end_step(self, handles: list[Handle]) -> None:
        """
        Queues the byte counts and timestamps of the training step that has just ended, and starts to time the next
        step. The very first step is not queued, because its start is unknown.

        Then passes the queued steps that the device has completed to the callback `on_step`. `handles` holds the
        statistics of each measured model.
        """
        self.count += 1
        start, self._start = self._start, Timestamp(handles[0].device)
        totals = [handle.counters.totals(reset=True, reader=self) for handle in handles]
        waits = [wait for handle in handles for wait in handle.counters.take_waits(self)]
        calls = self._script_waits.take()
        if start is not None:
            sent = sum(total["bytes_within_node"] + total["bytes_between_nodes"] for total in totals)
            between = sum(
                total["bytes_between_nodes"] * _ranks_on_first_machine(each) for total, each in zip(totals, handles)
            )
            syncs = max(each["steps"] for each in totals)
            local = sum(each["local_steps"] for each in totals) / sum(each["steps"] for each in totals)
            self._pending.append(
                _PendingStep(self.count, start, self._start, waits, calls, sent, between or sent, syncs, local)
            )
        self._on_step(self.finished())

    def finished(self) -> list[Step]:
        """
        Returns the measurements of the training steps that the device has completed since the previous call, oldest
        first. This never waits for the device.
        """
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


def _ranks_on_first_machine(handle: Handle) -> int:
    """
    Returns how many of the ranks that average the gradients of `handle`'s model are on the first machine.

    These ranks share one network link, so `--ddp_comm_report` multiplies one rank's bytes by this number.
    """
    return len(handle.topology.nodes[0])
