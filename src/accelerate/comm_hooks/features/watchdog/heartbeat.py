"""
Posts this rank's state to the store, and reads what the other ranks have found out.

Each beat takes a fixed number of small calls. Only a roll call reads every rank's beat, and one rank holds it on
behalf of all, so the store's traffic grows in proportion to the ranks.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import NamedTuple, Protocol

from .connection import Connection, parse
from .roll_call import Beat, Findings, decode, find_missing
from .start import VERDICT_KEY


_SOON_SECONDS = 0.02


class Errand(Protocol):
    def exchange(self, connection: Connection) -> bool:
        """Uses the store, on the heartbeat's thread. Returns whether to be called again before the next beat."""


class _FirstReading(NamedTuple):
    number: int
    time: float
    beats: dict[int, Beat]


class Heartbeat:
    """
    The only thread of the watchdog that calls the store. If the main machine loses power, such a call blocks for
    minutes, so other threads only set and read the attributes.

    Args:
        describe: Returns this rank's current state.
        errands: Other users of the store. The caller may change the list later.

    Attributes:
        period: The seconds between beats.
        expected: The ranks that should have a heartbeat.
        listen_seconds: Set it to ask for roll calls, in which a rank has this long to show that it is alive.
        findings: Those of the job's latest roll call.
        verdict: The message with which a rank is ending the job, if one is.
        main: The latest beat of rank 0, kept for when its machine and the store have gone.
    """

    def __init__(
        self,
        connection: Connection,
        rank: int,
        size: int,
        describe: Callable[[], Beat],
        errands: Sequence[Errand] = (),
    ) -> None:
        self._connection, self._rank, self._size, self._describe = connection, rank, size, describe
        self.period = 1.0
        self.expected: frozenset[int] = frozenset()
        self._errands = errands
        self.listen_seconds: float | None = None
        self.verdict: str | None = None
        self.main: Beat | None = None
        self.is_closed = False
        # After a restart, the store still holds what the last attempt wrote.
        self.findings = decode(Findings, connection.read("findings")) or Findings()
        self._old_verdict = connection.read(VERDICT_KEY)
        self._beats = 0
        self._post()
        self._answered_at = time.monotonic()
        self._first_reading: _FirstReading | None = None
        self._last_claim, self._claimed_at = 0, 0.0
        self._is_stopped = self._has_posted_verdict = False
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._run, name="comm-hook-heartbeat", daemon=True)
        self._thread.start()

    @property
    def silent_seconds(self) -> float:
        """How long an answer of the store is overdue."""
        return time.monotonic() - self._answered_at - self.period

    def wake(self) -> None:
        """Brings the next beat forward to now."""
        self._woken.set()

    def stop(self) -> None:
        """Posts a last beat. It waits only briefly, as the store may be out of reach."""
        self._is_stopped = True
        self.wake()
        self._thread.join(0 if self.silent_seconds > 2 else 2)

    def _run(self) -> None:
        with suppress(OSError, RuntimeError), closing(self._connection):
            while not self._is_stopped:
                self._post()
                self._listen()
                self._call_the_roll()
                is_hurried = self._run_errands()
                self._woken.wait(_SOON_SECONDS if is_hurried else self.period)
                self._woken.clear()
            self._post()
            self._run_errands()
        self.is_closed = True

    def _run_errands(self) -> bool:
        return any([errand.exchange(self._connection) for errand in list(self._errands)])

    def _post(self) -> None:
        self._beats += 1
        self._connection.write(f"beat/{self._rank}", self._describe()._replace(number=self._beats))

    def _listen(self) -> None:
        connection = self._connection
        if self.verdict is not None and not self._has_posted_verdict:
            self._has_posted_verdict = True
            # The random text tells it from an equal verdict before a restart.
            connection.write(VERDICT_KEY, [os.urandom(8).hex(), self.verdict])
        if (verdict := connection.read(VERDICT_KEY)) != self._old_verdict and isinstance(verdict, list):
            self._has_posted_verdict, self.verdict = True, self.verdict or str(verdict[-1])
        self.findings = decode(Findings, connection.read("findings")) or self.findings
        self.main = decode(Beat, connection.read("beat/0"))
        self._answered_at = time.monotonic()

    def _call_the_roll(self) -> None:
        """Takes this rank's roll call one stage further, or starts one if this rank is the first to want it."""
        now, seconds = time.monotonic(), self.listen_seconds
        if seconds is None:
            self._first_reading = None
        elif (first := self._first_reading) is not None:
            if now >= first.time + seconds:
                self._publish(
                    find_missing(first.number, first.beats, self._read_all(), now - first.time, self.expected)
                )
        # A rank that has claimed a roll call may have died or stopped waiting since.
        elif self._last_claim <= self.findings.number or now > self._claimed_at + seconds + 3 * self.period:
            self._last_claim, self._claimed_at = max(self._last_claim, self.findings.number) + 1, now
            if self._connection.store.add(f"claim/{self._last_claim}", 1) == 1:
                self._first_reading = _FirstReading(self._last_claim, now, self._read_all())

    def _publish(self, findings: Findings) -> None:
        self._connection.write("findings", findings)
        self.findings, self._first_reading = findings, None

    def _read_all(self) -> dict[int, Beat]:
        keys = [f"beat/{rank}" for rank in range(self._size)]
        # `multi_get` would wait for a key that is missing.
        if self._connection.store.check(keys):
            values = list(map(parse, self._connection.store.multi_get(keys)))
        else:
            values = list(map(self._connection.read, keys))
        return {rank: beat for rank, each in enumerate(values) if (beat := decode(Beat, each)) is not None}
