"""
A background thread of the stall watchdog, which publishes this rank's status in the job's `TCPStore`, and reads what
the other ranks have found out.

The status record that a rank publishes is a `Beat`. A *roll call* finds the ranks that hold up the job:

1. A rank that has waited too long claims the next roll call by incrementing a counter in the store. Only the first
   rank to claim it goes on.
2. That rank reads the beats of all ranks, and reads them again some seconds later.
3. `find_missing` compares the two readings. A rank whose beat has not changed no longer answers.
4. The rank writes the `Findings` to the store, where every rank reads them with its next beat.

A beat takes a fixed number of small calls to the store, and only one rank reads all beats. So the store's traffic
grows in proportion to the number of ranks, not to its square.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import NamedTuple, Protocol

from .connection import Connection, parse
from .roll_call import Beat, Findings, decode, find_missing
from .workers import VERDICT_KEY


_SOON_SECONDS = 0.02


class StoreTask(Protocol):
    """
    Work that needs the job's `TCPStore`, and that the stall watchdog's background thread runs regularly.

    `Comparer`, which compares hashes of the ranks' weights, is such a task.
    """

    def exchange(self, connection: Connection) -> bool:
        """
        Does the task's pending reads and writes in the job's `TCPStore`, on the stall watchdog's background thread.

        Returns `True` to be called again within some milliseconds, and `False` to wait for the regular interval.
        """


class _FirstReading(NamedTuple):
    """
    The first of two readings of all ranks' status, which are compared to find the ranks that hold up the job.

    Args:
        number: The serial number of this comparison, which is called a roll call.
        time: The value of `time.monotonic()` at the reading.
        beats: The status record that each rank had last published, by rank.
    """

    number: int
    time: float
    beats: dict[int, Beat]


class Heartbeat:
    """
    Starts a thread that writes this rank's status record (a *beat*) to the job's `TCPStore` once per `period`.

    On request, the thread also holds a *roll call*: it reads all ranks' beats twice, and publishes which ranks hold up
    the job.

    Once the constructor has returned, no other thread uses `connection`. If the main machine loses power, a call to
    the store blocks for minutes. The other threads therefore only set and read the attributes below.

    Args:
        connection: The connection to the store. The thread closes it when it ends.
        rank: This process's global rank.
        size: The number of ranks in the job.
        describe: Returns this rank's current status record.
        store_tasks: Further work to run after each beat. The caller may change the list later.

    Attributes:
        period: The seconds between two beats.
        expected: The ranks that should have a heartbeat.
        listen_seconds: Set it to a number to request roll calls, and to `None` to stop. It is the time between the two
            readings of a roll call, in which each rank must show that it is alive.
        findings: The result of the job's latest roll call.
        verdict: The message with which some rank is ending the job, or `None`. Setting it tells all ranks to exit.
        main: The latest beat of rank 0. It is kept for the case that rank 0's machine, and the store with it, goes
            away.
        is_closed: Whether the thread has ended, because it was stopped or because the store has gone.
    """

    def __init__(
        self,
        connection: Connection,
        rank: int,
        size: int,
        describe: Callable[[], Beat],
        store_tasks: Sequence[StoreTask] = (),
    ) -> None:
        self._connection, self._rank, self._size, self._describe = connection, rank, size, describe
        self.period = 1.0
        self.expected: frozenset[int] = frozenset()
        self._store_tasks = store_tasks
        self.listen_seconds: float | None = None
        self.verdict: str | None = None
        self.main: Beat | None = None
        self.is_closed = False
        # After a restart, the store still holds what the last attempt wrote.
        self.findings = decode(Findings, connection.read("findings")) or Findings()
        self._old_verdict = connection.read(VERDICT_KEY)
        self._beat_count = 0
        self._write_beat()
        self._answered_at = time.monotonic()
        self._first_reading: _FirstReading | None = None
        self._last_claim, self._claimed_at = 0, 0.0
        self._is_stopped = self._has_posted_verdict = False
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._run, name="comm-hook-heartbeat", daemon=True)
        self._thread.start()

    @property
    def silent_seconds(self) -> float:
        """
        The seconds since the job's `TCPStore` last answered the regular poll, minus the interval between polls.

        The value is negative until the next answer is due, and keeps growing if the store is out of reach.
        """
        return time.monotonic() - self._answered_at - self.period

    def wake(self) -> None:
        """Makes the background thread publish this rank's status and do its other work now, ahead of its schedule."""
        self._woken.set()

    def stop(self) -> None:
        """
        Makes the background thread publish this rank's status a last time, and end.

        It waits at most two seconds for the thread, because the job's `TCPStore` may be out of reach.
        """
        self._is_stopped = True
        self.wake()
        self._thread.join(0 if self.silent_seconds > 2 else 2)

    def _run(self) -> None:
        with suppress(OSError, RuntimeError), closing(self._connection):
            while not self._is_stopped:
                self._write_beat()
                self._read_shared_state()
                self._advance_roll_call()
                run_again_soon = self._run_store_tasks()
                self._woken.wait(_SOON_SECONDS if run_again_soon else self.period)
                self._woken.clear()
            self._write_beat()
            self._run_store_tasks()
        self.is_closed = True

    def _run_store_tasks(self) -> bool:
        """
        Calls `exchange` once on each of the constructor's `store_tasks`. Returns whether any wants a call again soon.
        """
        return any([task.exchange(self._connection) for task in list(self._store_tasks)])

    def _write_beat(self) -> None:
        self._beat_count += 1
        self._connection.write(f"beat/{self._rank}", self._describe()._replace(number=self._beat_count))

    def _read_shared_state(self) -> None:
        """
        Reads from the job's `TCPStore` what other ranks have published, into `verdict`, `findings` and `main`.

        These are any message that ends the job, the latest list of ranks that hold up the job, and rank 0's status. If
        this rank has set `verdict` in order to end the job, the method first publishes that message, once.
        """
        connection = self._connection
        if self.verdict is not None and not self._has_posted_verdict:
            self._has_posted_verdict = True
            # The random text distinguishes this verdict from an equal one that was written before a restart.
            connection.write(VERDICT_KEY, [os.urandom(8).hex(), self.verdict])
        if (verdict := connection.read(VERDICT_KEY)) != self._old_verdict and isinstance(verdict, list):
            self._has_posted_verdict, self.verdict = True, self.verdict or str(verdict[-1])
        self.findings = decode(Findings, connection.read("findings")) or self.findings
        self.main = decode(Beat, connection.read("beat/0"))
        self._answered_at = time.monotonic()

    def _advance_roll_call(self) -> None:
        """
        Takes the next step of a roll call, in which one rank reads all ranks' status twice to find who holds up the
        job.

        If `listen_seconds` is `None`, no roll call is wanted, and this rank abandons any that it has begun. If this
        rank took its first reading at least `listen_seconds` ago, it takes the second and publishes the result. If it
        has no first reading and has not tried recently, it tries to claim the next roll call, and takes the first
        reading if no other rank was faster. The method does not sleep.
        """
        now, seconds = time.monotonic(), self.listen_seconds
        if seconds is None:
            self._first_reading = None
        elif (first := self._first_reading) is not None:
            if now >= first.time + seconds:
                self._publish(
                    find_missing(first.number, first.beats, self._read_all(), now - first.time, self.expected)
                )
        # A claim expires, because the rank that made it may have died or stopped waiting since.
        elif self._last_claim <= self.findings.number or now > self._claimed_at + seconds + 3 * self.period:
            self._last_claim, self._claimed_at = max(self._last_claim, self.findings.number) + 1, now
            if self._connection.store.add(f"claim/{self._last_claim}", 1) == 1:
                self._first_reading = _FirstReading(self._last_claim, now, self._read_all())

    def _publish(self, findings: Findings) -> None:
        self._connection.write("findings", findings)
        self.findings, self._first_reading = findings, None

    def _read_all(self) -> dict[int, Beat]:
        """
        Returns each rank's latest status record from the job's `TCPStore`, leaving out ranks without a valid one.
        """
        keys = [f"beat/{rank}" for rank in range(self._size)]
        # `multi_get` would wait for a key that is missing.
        if self._connection.store.check(keys):
            values = list(map(parse, self._connection.store.multi_get(keys)))
        else:
            values = list(map(self._connection.read, keys))
        return {rank: beat for rank, each in enumerate(values) if (beat := decode(Beat, each)) is not None}
