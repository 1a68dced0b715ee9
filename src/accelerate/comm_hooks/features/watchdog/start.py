"""Says why a job has not started, while torch waits in silence for the other machines."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass

import psutil

from .connection import Connection
from .interface import is_own_address, local_address_towards
from .messages import listed, tell


PATIENCE_SECONDS = 30
# A rank that is ending the job writes its reason here.
VERDICT_KEY = "verdict"
_POLL_SECONDS, _CONNECT_SECONDS = 0.5, 2
# How long a worker is given to obey the end of a stalled job by itself.
_GRACE_SECONDS = 8


@dataclass
class Member:
    """
    One of the processes that must meet at the store: a machine's launcher, or else a rank.

    Args:
        noun: What its number is called, `"machine_rank"` or `"rank"`. Number 0 hosts the store.
        count: How many there must be.
        has_fixed_number: Whether the user has given out the numbers, so that two alike are a mistake.
    """

    noun: str
    number: int
    count: int
    host: str
    port: int
    has_fixed_number: bool

    @property
    def is_elastic_launcher(self) -> bool:
        """Whether its number means nothing, because torchrun numbers the machines as they come."""
        return self.noun == "machine_rank" and not self.has_fixed_number


class StartWatch:
    """
    A thread that signs `member` in at the store. Number 0 reads who has signed in, and names the rest.

    Args:
        has_started: Whether torch's own rendezvous is over.
        afterwards: What the thread goes on to do then, with its connection and the event that stops it.
    """

    def __init__(
        self,
        member: Member,
        has_started: Callable[[], bool],
        afterwards: Callable[[Connection, threading.Event], None] = lambda *_: None,
    ) -> None:
        self._member, self._has_started, self._afterwards = member, has_started, afterwards
        self._deadline = time.monotonic() + PATIENCE_SECONDS
        self._is_everyone_in = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="comm-hook-start", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1)

    def _is_time_to_speak(self) -> bool:
        """True once, when the start has taken too long."""
        if time.monotonic() < self._deadline:
            return False
        self._deadline = float("inf")
        return True

    def _run(self) -> None:
        # If the store goes away, torch reports that itself.
        with suppress(OSError, RuntimeError):
            if (connection := self._connect()) is not None:
                with closing(connection):
                    self._wait_for_the_others(connection)
                    self._afterwards(connection, self._stopped)

    def _connect(self) -> Connection | None:
        member = self._member
        while not self._stopped.is_set():
            had_started = self._has_started()
            try:
                return Connection(member.host, member.port, _CONNECT_SECONDS)
            except (OSError, RuntimeError, UnicodeError) as error:
                if had_started:
                    break
                if self._is_time_to_speak():
                    tell(_unreachable(member, error))
            self._stopped.wait(_POLL_SECONDS)
        return None

    def _wait_for_the_others(self, connection: Connection) -> None:
        member = self._member
        name = f"{socket.gethostname()} ({local_address_towards(member.host)})"
        key = member.noun if member.is_elastic_launcher else f"{member.noun}/{member.number}"
        connection.append(key, name)
        clash = _clash(member, member.number, connection.read_appended(key))
        while not (self._stopped.wait(_POLL_SECONDS) or self._has_started()):
            if member.number == 0:
                self._take_attendance(connection)
            if refusal := connection.read("refusal"):
                tell(str(refusal))
                # The others must read it before the store goes. No training has begun, so nothing is lost.
                time.sleep(4 * _POLL_SECONDS)
                os._exit(1)
        # The job had started before this member came, so nobody has refused it.
        if clash:
            tell(clash)

    def _take_attendance(self, connection: Connection) -> None:
        member, absent = self._member, []
        waited = f"After {PATIENCE_SECONDS} seconds at {member.host}:{member.port}, this job has not started"
        if member.is_elastic_launcher:
            if self._is_time_to_speak():
                names = sorted(map(str, connection.read_appended(member.noun)))
                tell(f"{waited}. It needs {member.count} machines, and these have joined: {', '.join(names)}.")
            return
        for number in range(member.count):
            names = connection.read_appended(f"{member.noun}/{number}")
            if clash := _clash(member, number, names):
                connection.write("refusal", clash)
            # The second key is torchrun's own, and shows a launcher that has joined without signing in.
            elif not names and not (
                member.noun == "machine_rank" and connection.has_foreign_key(f"none/torchelastic/role_info/{number}")
            ):
                absent.append(number)
        if not absent and not self._is_everyone_in:
            self._is_everyone_in, self._deadline = True, time.monotonic() + PATIENCE_SECONDS
        if self._is_time_to_speak():
            tell(f"{waited}: {_absence(member, absent)} Still waiting.")


def _clash(member: Member, number: int, names: list) -> str | None:
    """The message if several machines have signed in as `number`. One machine may do so twice, after a new launch."""
    if not member.has_fixed_number or len(machines := sorted(set(map(str, names)))) < 2:
        return None
    return (
        f"{' and '.join(machines)} both have {member.noun} {number}. Give each a {member.noun} of its own, from 0 on "
        f"the main machine to {member.count - 1}."
    )


def _absence(member: Member, absent: list[int]) -> str:
    if not absent:
        return (
            "everyone has joined, but the connections between them do not open. gloo and NCCL use ports of their own "
            "choice, so the firewall must pass all ports between the machines."
        )
    who = f"{listed(member.noun, absent)} {'have' if absent[1:] else 'has'} not joined, of {member.count} in all."
    if member.noun == "rank":
        return f"{who} A rank may still be loading, may not have been started, or may have stock accelerate."
    return (
        f"{who} Run the same command on every machine, each with its own `--machine_rank`, and let the firewall pass "
        f"port {member.port}."
    )


def _unreachable(member: Member, error: Exception) -> str:
    if member.number != 0 and is_own_address(member.host):
        advice = f"That address is this machine's own, and the main machine must have {member.noun} 0."
    else:
        advice = (
            f"Check that `main_process_ip` is the address of the machine with {member.noun} 0, that the job has been "
            "started there, and that no firewall blocks the port."
        )
    reason = str(getattr(error, "strerror", None) or error).partition("\n")[0]
    return (
        f"After {PATIENCE_SECONDS} seconds, {member.noun} {member.number} on {socket.gethostname()} cannot reach the "
        f"main machine at {member.host}:{member.port} ({reason}). {advice} Still trying."
    )


def workers() -> list[psutil.Process]:
    """The ranks that torchrun has started from this process."""
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "TORCHELASTIC_RUN_ID" in child.environ():
                found.append(child)
    return found


def end_frozen_workers(connection: Connection, stopped: threading.Event) -> None:
    """
    Runs in the launcher for as long as the job does. When `stall_timeout` ends the job, each rank exits by itself, but
    a rank that is frozen or stuck with the GIL cannot. Its launcher would wait for ever, and so kills it.
    """
    seen = connection.read(VERDICT_KEY)
    while not stopped.wait(2 * _POLL_SECONDS):
        if (message := connection.read(VERDICT_KEY)) != seen:
            # Listed now, since torchrun may start new ones meanwhile.
            seen, doomed = message, workers()
            stopped.wait(_GRACE_SECONDS)
            for worker in doomed:
                with suppress(psutil.Error):
                    worker.kill()
                    tell(f"Killed process {worker.pid}, which did not answer when `stall_timeout` ended the job.")
