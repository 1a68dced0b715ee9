"""Notices that this rank has waited too long for others, says for whom, and ends the job at `stall_timeout`."""

import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ...runtime.optimizers import listen_to_steps
from ...runtime.peer_failures import is_caused_by_peer
from ...runtime.transport import Channel
from .activity import Activity, activity_of
from .connection import Connection
from .heartbeat import Errand, Heartbeat
from .messages import tell
from .roll_call import NEVER_REPORTED, Beat, Findings
from .watchdog_internals import collectives_started


PATIENCE_SECONDS = 60
# A longer gap between two looks means that this process was suspended, most likely with the rest of the job.
_LONGEST_GAP_SECONDS = 3
# The beats that a live rank is given to show itself in a roll call, at the least.
_FEWEST_BEATS = 2.5


def _bytes_sent(on_cpu: bool) -> int:
    """Linux counts gloo's bytes for each process, but NCCL's only for the whole machine."""
    with suppress(AttributeError, OSError, ValueError, psutil.Error):
        if on_cpu and sys.platform == "linux":
            return psutil.Process().io_counters().write_chars
        return psutil.net_io_counters(nowrap=False).bytes_sent
    return 0


class Monitor:
    """
    Watches the thread that constructs it, from a thread of its own. A process has one for its default process group.

    It runs for as long as that group and any of its owners exist: an `Accelerator`'s session, or a model's open
    handle.
    """

    def __init__(self, connection: Connection, owner: object, errands: Sequence[Errand]) -> None:
        self.rank, self._size, self._host = dist.get_rank(), dist.get_world_size(), socket.gethostname()
        self._group = weakref.ref(dist.group.WORLD)
        self._address = connection.address
        self._training_thread, self._on_cpu = threading.current_thread(), True
        # Each owner's `stall_timeout`.
        self._owners: weakref.WeakKeyDictionary[object, float | None] = weakref.WeakKeyDictionary({owner: None})
        self._lock = threading.RLock()
        self._timeout = float("inf")
        self._steps_of: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._step = 0
        self._counts: tuple[int, ...] = (0,)
        self._activity = Activity()
        self._still_seconds = self._waited_seconds = 0.0
        # The number of the last roll call before this rank asked for one.
        self._asked_after: int | None = None
        self._has_told = self._has_noticed = False
        self._ending = ""
        self._stopped = threading.Event()
        self.heartbeat = Heartbeat(connection, self.rank, self._size, self._beat, errands)
        listen_to_steps(self)
        self._thread = threading.Thread(target=self._run, name="comm-hook-monitor", daemon=True)
        self._thread.start()

    def add_owner(self, owner: object, timeout: float | None, ranks: Iterable[int], device: torch.device) -> bool:
        """Watches for as long as `owner` exists, which `ranks` share. Returns `False` if it has stopped already."""
        with self._lock:
            if self._stopped.is_set() or self._group() is not dist.group.WORLD:
                return False
            self._owners[owner] = timeout
            # A script that prepares another model has survived any error so far.
            self._ending, self._has_noticed = "", False
            self._training_thread, self._on_cpu = threading.current_thread(), device.type == "cpu"
            self.heartbeat.expected |= frozenset(ranks)
            return self._follow_owners()

    def remove_owner(self, owner: object) -> None:
        with self._lock:
            self._owners.pop(owner, None)

    def _follow_owners(self) -> bool:
        """Takes on the owners' shortest timeout. Returns whether there is still anything to watch."""
        with self._lock:
            timeouts = [each for owner, each in list(self._owners.items()) if getattr(owner, "is_open", True)]
            if not timeouts or not dist.is_initialized() or self._group() is not dist.group.WORLD:
                self._stopped.set()
            self._timeout = min(filter(None, timeouts), default=float("inf"))
            self.heartbeat.period = min(max(self._timeout / 10, 0.2), 1)
            return not self._stopped.is_set()

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        return

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        self._steps_of[optimizer] = steps = self._steps_of.get(optimizer, 0) + 1
        self._step = max(self._step, steps)

    def _beat(self) -> Beat:
        place, _, waits, _ = self._activity
        sent = _bytes_sent(self._on_cpu) if waits else 0
        return Beat(self._host, 0, self._step, place, waits, sent, self._ending, self._has_noticed)

    def _run(self) -> None:
        try:
            self._watch()
        finally:
            self._activity, self._ending = Activity(), self._ending or "has ended its training"
            self.heartbeat.stop()

    def _watch(self) -> None:
        last = time.monotonic()
        while not self._stopped.wait(self.heartbeat.period / 2) and self._follow_owners():
            last, gap = time.monotonic(), time.monotonic() - last
            self._look(min(gap, _LONGEST_GAP_SECONDS))
            if self._waited_seconds and not self._has_noticed:
                self._judge_the_wait()
            if self.heartbeat.verdict is not None:
                self._end_the_job()

    def _look(self, seconds: float) -> None:
        """Adds `seconds` to the wait if the training thread is blocked where it was at the last look."""
        counts, before = (self._step, Channel.swaps_started, collectives_started()), self._activity
        if counts[0] != self._counts[0]:
            # Training is moving, so the stacks need not be read.
            self._activity = Activity()
        else:
            thread = self._training_thread if self._training_thread.is_alive() else threading.main_thread()
            is_sure = self._still_seconds >= min(10, self._timeout / 3)
            self._activity = activity_of(thread.ident or 0, self._on_cpu, is_sure)
        is_still = counts == self._counts and self._activity.instruction == before.instruction
        self._counts, self._still_seconds = counts, self._still_seconds + seconds if is_still else 0
        if is_still and self._activity.is_blocked:
            self._waited_seconds += seconds
        elif not self._has_noticed:
            self._forget_the_wait()

    def _forget_the_wait(self) -> None:
        self._waited_seconds, self._has_told = 0, False
        self._asked_after = self.heartbeat.listen_seconds = None

    def _judge_the_wait(self) -> None:
        period, waited = self.heartbeat.period, self._waited_seconds
        # The wait began up to two looks before the count did.
        patience = min(PATIENCE_SECONDS, self._timeout) - 1.5 * period
        listen = min(max(patience / 4, _FEWEST_BEATS * period), 10)
        due = self._timeout if self._has_told else patience
        if waited < due - listen - 3 * period:
            self._asked_after = self.heartbeat.listen_seconds = None
        elif (findings := self._ask(listen)) is not None and waited >= due:
            if not findings.text:
                return self._forget_the_wait()
            wait = f"Rank {self.rank} has waited {min(PATIENCE_SECONDS, self._timeout):g} seconds"
            if self._has_told:
                self.heartbeat.verdict = (
                    f"Ending the job, as rank {self.rank} has waited for longer than `stall_timeout`, "
                    f"{self._timeout:g} seconds:\n{findings.text}"
                )
            else:
                self._has_told = True
                tell(f"{wait} for other ranks:\n{findings.text}\n  Rank {self.rank} waits at {self._activity.place}.")

    def _ask(self, listen_seconds: float) -> Findings | None:
        """Asks for a roll call. Returns the findings once there are any that are newer than the question."""
        heartbeat = self.heartbeat
        if self._asked_after is None:
            self._asked_after, heartbeat.listen_seconds = heartbeat.findings.number, listen_seconds
            heartbeat.wake()
        if not heartbeat.is_closed and heartbeat.silent_seconds < listen_seconds:
            return heartbeat.findings if heartbeat.findings.number > self._asked_after else None
        # The main machine may have exited only because it found another rank gone.
        if heartbeat.is_closed and heartbeat.findings.is_anyone_gone and heartbeat.main and heartbeat.main.has_noticed:
            return heartbeat.findings
        if (main := heartbeat.main) is None:
            return Findings(0, f"  rank 0 {NEVER_REPORTED}, and its store at {self._address} no longer answers", True)
        if self.rank == 0:
            return Findings(0, f"  the job's store at {self._address} no longer answers", True)
        state = "has ended" if heartbeat.is_closed else "no longer answers: its machine or the link to it is down"
        return Findings(
            0,
            f"  rank 0 on {main.host} {state}. It was last seen after step {main.step}. The job's store was at "
            f"{self._address} on that machine, so nothing is known of the other ranks",
            True,
        )

    def _end_the_job(self) -> None:
        """No exception can reach a thread that is blocked in a collective, so the process exits from this thread."""
        tell(str(self.heartbeat.verdict))
        self.heartbeat.wake()
        # The store may go with this machine, and the other ranks and launchers must first read the verdict there.
        time.sleep(3)
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)

    def explain(self, error: BaseException) -> str:
        """
        Called when `error` has failed an exchange or is ending the process. If another rank has caused the error, this
        holds a roll call, which takes some seconds, and returns a line for each rank that is missing.
        """
        if self._stopped.is_set() or self._ending or self._has_noticed:
            return ""
        if not is_caused_by_peer(error):
            self._ending = f"has failed with {type(error).__name__}: {str(error)[:200]!r}"
            self.heartbeat.wake()
            return ""
        self._has_noticed, self._asked_after, period = True, None, self.heartbeat.period
        deadline = time.monotonic() + 4 * _FEWEST_BEATS * period
        while (findings := self._ask(_FEWEST_BEATS * period)) is None and time.monotonic() < deadline:
            time.sleep(period / 20)
        self.heartbeat.listen_seconds = None
        if self._size > 2 and not self.heartbeat.is_closed:
            # As in `_end_the_job`.
            time.sleep(1.5 * period)
        return findings.text if findings else ""

    def note_the_end(self) -> None:
        """Called when the script has ended. The process may still serve a checkpoint, so the heartbeat goes on."""
        self._ending = self._ending or "has ended"

    def stop(self) -> None:
        self._stopped.set()
        # This lasts until the process exits if the job is being ended.
        self._thread.join()
