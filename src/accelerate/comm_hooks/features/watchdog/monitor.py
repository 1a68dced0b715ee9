"""
Notices that this rank has waited too long for other ranks, names those ranks, and enforces `stall_timeout`.

A background thread does the following:

1. At least twice a second, it checks whether the training thread has made progress. If the training thread is still
   blocked in the same collective, the time counts as waiting.
2. Shortly before the wait reaches `PATIENCE_SECONDS`, or `stall_timeout` if that is less, it requests a roll call. In
   a roll call, one rank reads the status of all ranks from the job's `TCPStore` (see `heartbeat.py`).
3. If data is still moving, the transfer is only slow, and the count starts again. Otherwise the thread prints the
   ranks that hold up the job, once.
4. If the wait reaches `stall_timeout`, it publishes a message through the store, called the verdict. Every rank that
   reads the verdict prints it and exits.
"""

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
from ...runtime.recorder_internals import collectives_started
from ...runtime.transport import Channel
from .activity import Activity, activity_of
from .connection import Connection
from .heartbeat import Heartbeat, StoreTask
from .messages import print_message
from .roll_call import NEVER_REPORTED, Beat, Findings


# How long a rank waits before it prints which ranks it is waiting for.
PATIENCE_SECONDS = 60
# A longer gap between two checks means that this process was suspended, most likely with the rest of the job.
_LONGEST_GAP_SECONDS = 3
# A roll call lasts at least this many heartbeat periods, so that every live rank has time to send a new beat.
_MIN_ROLL_CALL_BEATS = 2.5


def _bytes_sent(on_cpu: bool) -> int:
    """
    Returns a running count of bytes sent, which tells a slow transfer from a stalled one, or 0 if there is no count.

    For CPU training on Linux, the count is all that this process has written, which includes gloo's traffic. Otherwise
    it is the network traffic of the whole machine, because Linux does not count NCCL's bytes by process.
    """
    with suppress(AttributeError, OSError, ValueError, psutil.Error):
        if on_cpu and sys.platform == "linux":
            return psutil.Process().io_counters().write_chars
        return psutil.net_io_counters(nowrap=False).bytes_sent
    return 0


class Monitor:
    """
    Watches the training thread from a background thread, and reports when this rank is stuck waiting for other ranks.

    A process has one monitor, for its default process group. The training thread is the thread that last called the
    constructor or `add_owner`. The monitor runs for as long as the process group and at least one *owner* exist. An
    owner is an object that wants the monitoring, on behalf of an `Accelerator` or a model. If a wait exceeds an
    owner's `stall_timeout`, the monitor ends the job.

    Args:
        connection: The connection to the job's `TCPStore`. A second background thread, the `Heartbeat`, takes it over
            to publish this rank's status.
        owner: The first owner. It is held weakly.
        store_tasks: Further work for the heartbeat's thread.
    """

    def __init__(self, connection: Connection, owner: object, store_tasks: Sequence[StoreTask]) -> None:
        self.rank, self._size, self._host = dist.get_rank(), dist.get_world_size(), socket.gethostname()
        self._group = weakref.ref(dist.group.WORLD)
        self._address = connection.address
        self._training_thread, self._on_cpu = threading.current_thread(), True
        # Each owner's `stall_timeout`.
        self._owners: weakref.WeakKeyDictionary[object, float | None] = weakref.WeakKeyDictionary({owner: None})
        self._lock = threading.RLock()
        self._timeout = float("inf")
        self._steps_by_optimizer: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._step = 0
        # The optimizer steps, transfers and collectives at the previous check.
        self._counts: tuple[int, ...] = (0,)
        self._activity = Activity()
        # How long the training thread has made no progress, and how long it has also been blocked by a transfer.
        self._still_seconds = self._waited_seconds = 0.0
        # The number of the last roll call before this rank asked for one.
        self._asked_after: int | None = None
        self._has_reported_wait = self._failed_by_peer = False
        self._ending = ""
        self._stopped = threading.Event()
        self.heartbeat = Heartbeat(connection, self.rank, self._size, self._current_beat, store_tasks)
        listen_to_steps(self)
        self._thread = threading.Thread(target=self._run, name="comm-hook-monitor", daemon=True)
        self._thread.start()

    def add_owner(self, owner: object, timeout: float | None, ranks: Iterable[int], device: torch.device) -> bool:
        """
        Keeps this stall monitor running for as long as `owner` exists, and makes the calling thread the one that is
        watched.

        Returns `False` if the monitor has stopped or the default process group was replaced. The caller then needs a
        new monitor. Otherwise it returns `True`.

        Args:
            owner: The object that wants the monitoring. It is held weakly.
            timeout: The owner's `stall_timeout` in seconds, or `None`. The shortest timeout of all owners applies.
            ranks: The ranks that have such an owner too, and so should be publishing their status.
            device: The device on which the model trains.
        """
        with self._lock:
            if self._stopped.is_set() or self._group() is not dist.group.WORLD:
                return False
            self._owners[owner] = timeout
            # A script that prepares another model has survived any error so far.
            self._ending, self._failed_by_peer = "", False
            self._training_thread, self._on_cpu = threading.current_thread(), device.type == "cpu"
            self.heartbeat.expected |= frozenset(ranks)
            return self._refresh_from_owners()

    def remove_owner(self, owner: object) -> None:
        """
        Undoes `add_owner` for `owner`, if it was added. The stall monitor stops soon after its last owner is removed.
        """
        with self._lock:
            self._owners.pop(owner, None)

    def _refresh_from_owners(self) -> bool:
        """
        Adopts the shortest `stall_timeout` of the owners, which are the objects that have asked for stall monitoring.

        An owner whose `is_open` is false does not count. The interval at which this rank publishes its status becomes
        a tenth of the timeout, kept between 0.2 and 1 seconds. The method stops the monitor if no owner is left, or if
        the process group has gone. Returns whether the monitor still runs.
        """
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
        """Counts an optimizer step. With several optimizers, the rank's step number is the highest of their counts."""
        self._steps_by_optimizer[optimizer] = steps = self._steps_by_optimizer.get(optimizer, 0) + 1
        self._step = max(self._step, steps)

    def _current_beat(self) -> Beat:
        """Returns this rank's status, such as its step and whether it waits, for a background thread to publish."""
        # What the last check found says nothing of a rank that has stepped since.
        place, _, waits, _ = self._activity if self._counts[0] == self._step else Activity()
        sent = _bytes_sent(self._on_cpu) if waits else 0
        return Beat(self._host, 0, self._step, place, waits, sent, self._ending, self._failed_by_peer)

    def _run(self) -> None:
        try:
            self._watch()
        finally:
            self._activity, self._ending = Activity(), self._ending or "has ended its training"
            self.heartbeat.stop()

    def _watch(self) -> None:
        last = time.monotonic()
        while not self._stopped.wait(self.heartbeat.period / 2) and self._refresh_from_owners():
            last, gap = time.monotonic(), time.monotonic() - last
            self._check_progress(min(gap, _LONGEST_GAP_SECONDS))
            if self._waited_seconds and not self._failed_by_peer:
                self._handle_long_wait()
            if self.heartbeat.verdict is not None:
                self._end_the_job()

    def _check_progress(self, seconds: float) -> None:
        """
        Updates how long the training thread has been waiting for other ranks. `seconds` is the time since the last
        check.

        The wait grows by `seconds` if the thread is blocked in a collective where it was at the last check. Otherwise
        the wait is reset, as after an optimizer step, a new transfer or collective, or a move to another instruction.
        It is not reset once this rank has failed because of another rank.
        """
        counts, before = (self._step, Channel.swaps_started, collectives_started()), self._activity
        if counts[0] != self._counts[0]:
            # Training is moving, so the stacks need not be read.
            self._activity = Activity()
        else:
            thread = self._training_thread if self._training_thread.is_alive() else threading.main_thread()
            thorough = self._still_seconds >= min(10, self._timeout / 3)
            self._activity = activity_of(thread.ident or 0, self._on_cpu, thorough)
        is_still = counts == self._counts and self._activity.instruction == before.instruction
        self._counts = counts
        self._still_seconds = self._still_seconds + seconds if is_still else 0
        if is_still and self._activity.is_blocked:
            self._waited_seconds += seconds
        elif not self._failed_by_peer:
            self._reset_wait()

    def _reset_wait(self) -> None:
        self._waited_seconds, self._has_reported_wait = 0, False
        self._asked_after = self.heartbeat.listen_seconds = None

    def _handle_long_wait(self) -> None:
        """
        Reports, and later ends, a long wait of this rank for other ranks. Called at each check while the rank is
        blocked.

        When the wait nears a limit, this method requests a roll call, which finds the ranks that hold up the job. At
        the first limit, about `PATIENCE_SECONDS` or `stall_timeout` if that is less, it prints those ranks. At the
        second limit, `stall_timeout`, it sets the message that makes all ranks exit. If the roll call finds that data
        is still moving, the wait is reset instead.
        """
        period, waited = self.heartbeat.period, self._waited_seconds
        # The wait began up to two checks before it was first counted.
        patience = min(PATIENCE_SECONDS, self._timeout) - 1.5 * period
        listen = min(max(patience / 4, _MIN_ROLL_CALL_BEATS * period), 10)
        due = self._timeout if self._has_reported_wait else patience
        if waited < due - listen - 3 * period:
            self._asked_after = self.heartbeat.listen_seconds = None
        elif (findings := self._request_roll_call(listen)) is not None and waited >= due:
            if not findings.text:
                return self._reset_wait()
            wait = f"Rank {self.rank} has waited {min(PATIENCE_SECONDS, self._timeout):g} seconds"
            if self._has_reported_wait:
                self.heartbeat.verdict = (
                    f"Ending the job, as rank {self.rank} has waited for longer than `stall_timeout`, "
                    f"{self._timeout:g} seconds:\n{findings.text}"
                )
            else:
                self._has_reported_wait = True
                print_message(
                    f"{wait} for other ranks:\n{findings.text}\n  Rank {self.rank} waits at {self._activity.place}."
                )

    def _request_roll_call(self, listen_seconds: float) -> Findings | None:
        """
        Requests a roll call, in which one rank reads all ranks' status twice, `listen_seconds` apart, to find who is
        stuck.

        The method does not block. It returns `None` until there is a result newer than the request, so the caller
        repeats the call.

        A roll call needs the job's `TCPStore`, which runs on the machine of rank 0. If the store has closed, or has
        not answered for `listen_seconds`, the result says so, and gives what is known of rank 0. If rank 0 exited only
        because another rank had gone, the last roll call's result is returned instead.
        """
        heartbeat = self.heartbeat
        if self._asked_after is None:
            self._asked_after, heartbeat.listen_seconds = heartbeat.findings.number, listen_seconds
            heartbeat.wake()
        if not heartbeat.is_closed and heartbeat.silent_seconds < listen_seconds:
            return heartbeat.findings if heartbeat.findings.number > self._asked_after else None
        # The main machine may have exited only because it found another rank gone.
        if (
            heartbeat.is_closed
            and heartbeat.findings.is_anyone_gone
            and heartbeat.main
            and heartbeat.main.failed_by_peer
        ):
            return heartbeat.findings
        if (main := heartbeat.main) is None:
            return Findings(0, f"  rank 0 {NEVER_REPORTED}, and its store at {self._address} no longer answers", True)
        if self.rank == 0:
            return Findings(0, f"  the job's store at {self._address} no longer answers", True)
        state = "has ended" if heartbeat.is_closed else "no longer answers: its machine or the link to it is down"
        return Findings(
            0,
            f"  rank 0 on {main.host} {state}. It was last seen after step {main.step}. The job's store was at "
            f"{self._address} on that machine, so nothing is known of the other ranks"
            + (
                ". One of that machine's ranks may have failed first, so read its output"
                if heartbeat.is_closed
                else ""
            ),
            True,
        )

    def _end_the_job(self) -> None:
        """
        Prints the message that some rank has exceeded `stall_timeout`, and exits the process with status 1 three
        seconds later.

        The exit comes from the monitor's thread, because no exception can reach a thread that is blocked in a
        collective.
        """
        print_message(str(self.heartbeat.verdict))
        self.heartbeat.wake()
        # The store may end with this process, so the other ranks and launchers get time to read the verdict first.
        time.sleep(3)
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)

    def explain(self, error: BaseException) -> str:
        """
        Returns text with a line for each rank that has failed or holds up the job, if `error` comes from the
        distributed backend. Such an error usually means that another rank has died or is late.

        It is called when `error` has made a transfer fail or is ending the process. It blocks for some seconds while
        the status of all ranks is collected. For any other kind of error, the method publishes the error for the
        other ranks' messages, and returns an empty string. The result is also empty if no such rank is found in time,
        if an earlier error or the script's end was recorded already, or if the monitor has stopped.
        """
        if self._stopped.is_set() or self._ending or self._failed_by_peer:
            return ""
        if not is_caused_by_peer(error):
            self._ending = f"has failed with {type(error).__name__}: {str(error)[:200]!r}"
            self.heartbeat.wake()
            return ""
        self._failed_by_peer, self._asked_after, period = True, None, self.heartbeat.period
        deadline = time.monotonic() + 4 * _MIN_ROLL_CALL_BEATS * period
        while (
            findings := self._request_roll_call(_MIN_ROLL_CALL_BEATS * period)
        ) is None and time.monotonic() < deadline:
            time.sleep(period / 20)
        self.heartbeat.listen_seconds = None
        if self._size > 2 and not self.heartbeat.is_closed:
            # The store may end with this process, so the other ranks get time to read the findings first.
            time.sleep(1.5 * period)
        return findings.text if findings else ""

    def mark_script_ended(self) -> None:
        """
        Records that the user's script has ended, so that ranks that wait for this rank report it as ended.

        A failure that was recorded earlier is kept. This rank goes on publishing its status, because the process may
        stay alive to send its part of a checkpoint to another rank.
        """
        self._ending = self._ending or "has ended"

    def stop(self) -> None:
        """Stops watching for stalls and publishing this rank's status, and waits for the watching thread to end."""
        self._stopped.set()
        # If the thread is in `_end_the_job`, this call blocks until the process exits.
        self._thread.join()
