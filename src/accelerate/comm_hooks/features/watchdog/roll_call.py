"""Works out which ranks hold the others up, from two readings of every rank's heartbeat."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeVar


NEVER_REPORTED = (
    "has never reported (it may have stock accelerate, an earlier release of this fork or no `ddp_*` setting, or may "
    "not have made its `Accelerator` yet)"
)
_MOST_LINES = 8
# A rank that sends more bytes a second than this is in a slow transfer, and has not stalled.
_TRANSFER_RATE = 50_000
_Record = TypeVar("_Record", "Beat", "Findings")


class Beat(NamedTuple):
    """
    What a rank posts about itself.

    Args:
        number: Counts the rank's beats, so it stops changing when the rank does.
        step: The optimizer steps that it has taken.
        place: The script's file and line, if the rank has been within one step for a moment.
        waits: Whether it is waiting for a transfer.
        sent: A running count of bytes sent.
        ending: How the rank has ended or failed, in words, if it has.
        has_noticed: Whether it has failed only because of another rank.
    """

    host: str = ""
    number: int = 0
    step: int = 0
    place: str = ""
    waits: bool = False
    sent: int = 0
    ending: str = ""
    has_noticed: bool = False


class Findings(NamedTuple):
    """
    The outcome of a roll call, which one rank holds on behalf of all.

    Args:
        number: Counts the job's roll calls.
        text: Who is missing, with a line for each. It is empty if nobody is, and data is on its way.
        is_anyone_gone: Whether a rank has ended, failed or fallen silent.
    """

    number: int = 0
    text: str = ""
    is_anyone_gone: bool = False


def decode(kind: type[_Record], values: object) -> _Record | None:
    """Makes a record of what a peer has posted. Returns `None` if the values have another shape."""
    fits = isinstance(values, list) and list(map(type, values)) == list(map(type, kind()))
    return kind._make(values) if fits and isinstance(values, list) else None


def _state(beat: Beat, is_silent: bool) -> str:
    place = f" at {beat.place}" if beat.place else ""
    if beat.ending and not beat.waits:
        return f"{beat.ending} after step {beat.step}"
    if is_silent:
        return f"no longer answers. It was last seen after step {beat.step}{place}"
    return f"is {'waiting' if beat.waits else 'busy'} after step {beat.step}{place}"


def _as_text(lines: list[str]) -> str:
    more = [f"and {len(lines) - _MOST_LINES} more ranks"] if len(lines) > _MOST_LINES else []
    return "\n".join(f"  {line}" for line in lines[:_MOST_LINES] + more)


def find_missing(
    number: int, before: Mapping[int, Beat], after: Mapping[int, Beat], seconds: float, expected: Collection[int]
) -> Findings:
    """
    Args:
        before, after: The beats by rank, read `seconds` apart.
        expected: The ranks that should have a heartbeat.
    """
    gone, busy, waiting = [], [], {}
    for rank, beat in after.items():
        is_silent = rank in before and before[rank].number == beat.number
        line = f"rank {rank} on {beat.host} {_state(beat, is_silent)}"
        if beat.has_noticed:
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
    # One line for each different place comes first, so that the odd rank out is never cut from the list.
    first_at = {(after[rank].step, after[rank].place): rank for rank in reversed(waiting)}.values()
    lines = [waiting[rank] for rank in sorted(waiting, key=lambda rank: rank not in first_at)]
    cause = (
        "They seem to be in different collectives, as when one rank has fewer batches or takes another branch"
        if len(first_at) > 1
        else "The link that carries their collectives may be down"
    )
    return Findings(
        number, f"{_as_text(lines)}\n  Every rank is waiting, and no data moves. {cause}." if lines else ""
    )
