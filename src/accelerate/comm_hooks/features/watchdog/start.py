"""
Explains why a job on several machines has not started, while torch waits silently for the other machines.

Each launcher, or each rank, runs a `StartWatch` thread:

1. The thread connects to the `TCPStore` on the main machine. If it cannot after `PATIENCE_SECONDS`, it says what to
   check.
2. Twice a second, the thread writes its machine's name to the store, under its number: its `machine_rank` or its rank.
3. The thread with number 0 reads these names and clears them, so a process that has been stopped leaves no name
   behind. After `PATIENCE_SECONDS`, it prints the numbers that are absent.
4. If the user gave two machines the same number, every process prints an error and exits.
"""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass

from .connection import Connection
from .interface import is_own_address, local_address_towards
from .messages import format_numbers, print_message
from .workers import exit_with_workers


# How long the start may take before a message is printed.
PATIENCE_SECONDS = 30
_POLL_SECONDS, _CONNECT_SECONDS = 0.5, 2


@dataclass
class Member:
    """
    One of the processes that must connect to the `TCPStore` before a job can start: a machine's launcher, or a rank.

    Args:
        noun: The name of `number` in messages and keys: `"machine_rank"` for a launcher, and `"rank"` for a rank.
        number: The process's machine rank or rank. Number 0 hosts the store.
        count: How many such processes the job needs.
        host: The address of the store.
        port: The port of the store.
        has_fixed_number: Whether the user assigned the numbers, so that two equal numbers are a mistake.
    """

    noun: str
    number: int
    count: int
    host: str
    port: int
    has_fixed_number: bool

    @property
    def is_elastic_launcher(self) -> bool:
        """
        Whether this is a launcher whose `machine_rank` means nothing, as torchrun numbers machines when they join.
        """
        return self.noun == "machine_rank" and not self.has_fixed_number


class StartWatch:
    """
    Starts a thread that registers this process in the job's `TCPStore`, and prints what is wrong if the job is slow to
    start.

    Each launcher, or each rank, has such a thread. The thread of machine or rank 0 reads which processes have
    registered, and names the absent ones. If the user gave two machines the same `machine_rank` or rank, the thread
    exits the process. The constructor does not block.

    Args:
        member: Describes this process, and holds the store's address.
        has_started: Returns whether torch's own rendezvous is over.
        afterwards: Runs on the same thread after the rendezvous. It receives the connection to the store, and the
            event that `stop` sets.
    """

    def __init__(
        self,
        member: Member,
        has_started: Callable[[], bool],
        afterwards: Callable[[Connection, threading.Event], None] = lambda *_: None,
    ) -> None:
        self._member, self._has_started, self._afterwards = member, has_started, afterwards
        self._deadline = time.monotonic() + PATIENCE_SECONDS
        self._is_everyone_in, self._joined = False, set[int]()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="comm-hook-start", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1)

    def _is_time_to_warn(self) -> bool:
        """Returns whether to report now that the job is slow to start: `True` once after each deadline has passed."""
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
        """
        Returns a connection to the job's `TCPStore`, and retries until the store answers.

        After `PATIENCE_SECONDS` it prints what to check, once. It returns `None` if `stop` is called, or if the job
        has started although the store cannot be reached.
        """
        member = self._member
        while not self._stopped.is_set():
            had_started = self._has_started()
            try:
                return Connection(member.host, member.port, _CONNECT_SECONDS)
            except (OSError, RuntimeError, UnicodeError) as error:
                if had_started:
                    break
                if self._is_time_to_warn():
                    print_message(_unreachable_message(member, error))
            self._stopped.wait(_POLL_SECONDS)
        return None

    def _wait_for_the_others(self, connection: Connection) -> None:
        """
        Registers this launcher or rank in the job's `TCPStore`, and polls until the job starts or `stop` is called.

        It exits the process with status 1 if it learns that two machines were given the same `machine_rank` or rank.
        """
        member = self._member
        name = f"{socket.gethostname()} ({local_address_towards(member.host)})"
        key = f"{member.noun}/{member.number}"
        connection.append(member.noun if member.is_elastic_launcher else key, name)
        while not (self._stopped.wait(_POLL_SECONDS) or self._has_started()):
            if member.number != 0 and not member.is_elastic_launcher:
                connection.append(key, name)
            if member.number == 0:
                self._check_who_joined(connection)
            if refusal := connection.read("refusal"):
                print_message(str(refusal))
                # The other members must read the error before the store ends with this process. No training has
                # begun, so the exit loses nothing.
                time.sleep(4 * _POLL_SECONDS)
                exit_with_workers()
        # If the job had started before this member registered, member 0 has not seen the duplicate number.
        if duplicate := _duplicate_message(member, member.number, [name, *connection.read_appended(f"started/{key}")]):
            print_message(duplicate)
        if self._has_started():
            connection.append(f"started/{key}", name)

    def _check_who_joined(self, connection: Connection) -> None:
        """
        Reads which launchers or ranks have registered in the job's `TCPStore`, and reports a start that is overdue.

        Only machine or rank 0 calls this method. After `PATIENCE_SECONDS`, it prints who is absent or, if torchrun
        numbers the machines, who has joined. If two machines were given the same `machine_rank` or rank, it writes an
        error under the key "refusal", which makes all registered processes exit.
        """
        member, absent = self._member, []
        waited = f"After {PATIENCE_SECONDS} seconds at {member.host}:{member.port}, this job has not started"
        if member.is_elastic_launcher:
            if self._is_time_to_warn():
                names = sorted(map(str, connection.read_appended(member.noun)))
                print_message(
                    f"{waited}. It needs {member.count} machines, and these have joined: {', '.join(names)}."
                )
            return
        for number in range(member.count):
            if names := connection.read_appended(key := f"{member.noun}/{number}"):
                self._joined.add(number)
            # If two machines have number 0, each would clear its own name before the other has read that name.
            if names and number != 0:
                connection.store.delete_key(key)
            if duplicate := _duplicate_message(member, number, names):
                connection.write("refusal", duplicate)
            # torchrun writes the second key itself. That key reveals a launcher that has joined without a watchdog.
            elif number not in self._joined and not (
                member.noun == "machine_rank" and connection.has_torch_key(f"none/torchelastic/role_info/{number}")
            ):
                absent.append(number)
        if not absent and not self._is_everyone_in:
            self._is_everyone_in, self._deadline = True, time.monotonic() + PATIENCE_SECONDS
        if self._is_time_to_warn():
            print_message(f"{waited}: {_absence_message(member, absent)} Still waiting.")


def _duplicate_message(member: Member, number: int, names: list) -> str | None:
    """
    Returns an error message if different machines have joined the job with the same `number`, or else `None`.

    `number` is a `machine_rank` or a rank, as `member.noun` says, and `names` are the machines that have registered
    with it. One machine may appear twice, if the job was launched there again. The result is always `None` if
    torchrun, and not the user, assigns the numbers.
    """
    if not member.has_fixed_number or len(machines := sorted(set(map(str, names)))) < 2:
        return None
    return (
        f"{' and '.join(machines)} both have {member.noun} {number}. Give each a {member.noun} of its own, from 0 on "
        f"the main machine to {member.count - 1}."
    )


def _absence_message(member: Member, absent: list[int]) -> str:
    """
    Returns text that says why a job has not started: it names the `absent`, or blames the firewall if there are none.

    `absent` holds the machine ranks or ranks, as `member.noun` says, that have not joined.
    """
    if not absent:
        return (
            "everyone has joined, but the connections between them do not open. gloo and NCCL use ports of their own "
            "choice, so the firewall must pass all ports between the machines."
        )
    verb = "have" if len(absent) > 1 else "has"
    who = f"{format_numbers(member.noun, absent)} {verb} not joined, of {member.count} in all."
    if member.noun == "rank":
        return f"{who} A rank may still be loading, may not have been started, or may have stock accelerate."
    return (
        f"{who} Run the same command on every machine, each with its own `--machine_rank`, and let the firewall pass "
        f"port {member.port}."
    )


def _unreachable_message(member: Member, error: Exception) -> str:
    """Returns the message for a launcher or rank that cannot reach the job's `TCPStore`, with what to check."""
    if member.number != 0 and not member.is_elastic_launcher and is_own_address(member.host):
        advice = f"That address is this machine's own, and the main machine must have {member.noun} 0."
    elif member.is_elastic_launcher and is_own_address(member.host):
        advice = (
            "That address is this machine's own, but torch's `c10d` rendezvous has not seen that, because the host "
            "name resolves to another address. Pass `--rdzv_backend static` on every machine."
        )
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
