"""
Works out which ranks hold up the job, from two readings of the status that each rank publishes in the `TCPStore`.

Taking and comparing the two readings is called a roll call. `heartbeat.py` takes the readings.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeVar


NEVER_REPORTED = (
    "has never reported (it may have stock accelerate, an earlier release of this fork or no `ddp_*` setting, or may "
    "not have made its `Accelerator` yet)"
)
_MAX_LINES = 8
# A rank that sends more bytes a second than this is in a slow transfer, and has not stalled.
_TRANSFER_RATE = 50_000
_Record = TypeVar("_Record", "Beat", "Findings")


class Beat(NamedTuple):
    """
    The status record that a rank publishes in the job's `TCPStore` at least once a second, for the stall watchdog.

    Args:
        host: The name of the rank's machine.
        number: Counts the records that the rank has published. If it stops growing, the rank is dead, frozen or cut
            off.
        step: The number of optimizer steps that the rank has taken.
        place: The script's current file and line. It is empty if the rank has just finished a step.
        waits: Whether the rank is waiting for a collective or another transfer between ranks.
        sent: A running count of bytes sent. It is zero unless the rank is waiting.
        ending: Words that say how the rank has ended or failed. It is empty while the rank runs.
        failed_by_peer: Whether the rank has failed only because of another rank.
    """

    host: str = ""
    number: int = 0
    step: int = 0
    place: str = ""
    waits: bool = False
    sent: int = 0
    ending: str = ""
    failed_by_peer: bool = False


class Findings(NamedTuple):
    """
    The result of a roll call, in which one rank reads the status of all ranks to find those that hold up the job.

    Args:
        number: Counts the job's roll calls, so that a reader can tell new findings from old ones.
        text: A line for each rank that holds up the job. It is empty if no rank does, as when a transfer is only slow.
        is_anyone_gone: Whether a rank has ended, has failed or no longer answers.
    """

    number: int = 0
    text: str = ""
    is_anyone_gone: bool = False


def decode(kind: type[_Record], values: object) -> _Record | None:
    """
    Converts a JSON list that a rank has written to the job's `TCPStore` into the named tuple `kind`.

    `kind` is `Beat` (a rank's status) or `Findings` (a report on stuck ranks). Returns `None` unless the list matches
    the record's fields in number and type.
    """
    fits = isinstance(values, list) and list(map(type, values)) == list(map(type, kind()))
    return kind._make(values) if fits and isinstance(values, list) else None


def _describe_state(beat: Beat, is_silent: bool) -> str:
    """
    Returns the words that follow a rank's name in a report of a stall, such as "is busy after step 7 at ...".

    `beat` is the status that the rank last published, and `is_silent` says that the rank has stopped publishing.
    """
    place = f" at {beat.place}" if beat.place else ""
    if beat.ending and not beat.waits:
        return f"{beat.ending} after step {beat.step}"
    if is_silent:
        return f"no longer answers. It was last seen after step {beat.step}{place}"
    return f"is {'waiting' if beat.waits else 'busy'} after step {beat.step}{place}"


def _as_text(lines: list[str]) -> str:
    """Joins the first `_MAX_LINES` of `lines`, one for each rank, into an indented block, and counts any others."""
    more = [f"and {len(lines) - _MAX_LINES} more ranks"] if len(lines) > _MAX_LINES else []
    return "\n".join(f"  {line}" for line in lines[:_MAX_LINES] + more)


def find_missing(
    number: int, before: Mapping[int, Beat], after: Mapping[int, Beat], seconds: float, expected: Collection[int]
) -> Findings:
    """
    Compares two readings of the status records that all ranks publish, and returns which ranks hold up the job.

    1. Ranks that have ended, no longer answer, are busy outside a collective or never published a record are listed.
    2. If there is no such rank, all ranks are waiting. If any of them is still sending data, the transfer is only
       slow, and the findings have no text.
    3. Otherwise the waiting ranks are listed with the likely cause: mismatched collectives, or a dead link.

    A rank that has failed only because of another rank is never listed.

    Args:
        number: The serial number of this comparison, which is copied into the result.
        before: The first reading, by rank.
        after: The second reading, by rank.
        seconds: The time between the two readings.
        expected: The ranks that should be publishing records.
    """
    gone, busy, waiting = [], [], {}
    for rank, beat in after.items():
        is_silent = rank in before and before[rank].number == beat.number
        line = f"rank {rank} on {beat.host} {_describe_state(beat, is_silent)}"
        if beat.failed_by_peer:
            continue
        if is_silent or (beat.ending and not beat.waits):
            gone.append(line)
        elif not beat.waits:
            busy.append(line)
        else:
            waiting[rank] = line
    unseen = [f"rank {rank} {NEVER_REPORTED}" for rank in expected if rank not in after]
    if gone or busy or unseen:
        return Findings(number, _as_text(gone + busy + unseen), bool(gone))
    if any(after[rank].sent - before.get(rank, after[rank]).sent > _TRANSFER_RATE * seconds for rank in waiting):
        return Findings(number)
    # The lowest rank at each distinct step and line comes first. A rank that waits in another place than all the
    # others is then not lost when the list is cut short.
    first_at = {(after[rank].step, after[rank].place): rank for rank in reversed(waiting)}.values()
    lines = [waiting[rank] for rank in sorted(waiting, key=lambda rank: rank not in first_at)]
    cause = (
        "They seem to be in different collectives, as when one rank has fewer batches or takes another branch"
        if len(first_at) > 1
        else "The link that carries their collectives may be down"
    )
    text = f"{_as_text(lines)}\n  Every rank is waiting, and no data moves. {cause}." if lines else ""
    return Findings(number, text)
