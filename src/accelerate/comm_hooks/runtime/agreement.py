"""
Checks that all ranks have the same value, such as their settings, and raises a clear error on every rank if not.

Ranks that disagree would go on to start mismatched collectives, which hang or abort the process without saying why.

1. Each rank builds a record of 1,024 bytes. It holds a hash of the rank's value, a description for people, an optional
   note, and the release of accelerate. An error on a rank takes the place of that rank's value.
2. The ranks all-gather the records.
3. If the releases or the hashes differ, every rank raises, and names which rank has what.
"""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from pkgutil import resolve_name
from typing import TypeVar

import numpy
import torch
import torch.distributed as dist

from .torch_internals import check_torch


_DIGEST_BYTES = 16
# With the digest, these parts must add up to 1,024 bytes in every release. Otherwise ranks with different releases
# would abort in the very all-gather that is meant to report the difference.
_TEXT_BYTES, _NOTE_BYTES, _RELEASE_BYTES = 912, 32, 64
_RELEASE_MARK = "accelerate "
# The version is looked up by name, because an import of the top package would make this layer depend on all other
# layers.
RELEASE: str = resolve_name("accelerate:__version__")
_Value = TypeVar("_Value")


def require_torch(
    group: dist.ProcessGroup, device: torch.device, read_names: Callable[[], object] = lambda: None
) -> None:
    """
    Raises on every rank if the torch of any rank lacks a private attribute or function that the communication hooks
    use.

    Every rank of `group` must call this function, and it blocks.

    Args:
        read_names: Accesses any further private attributes that the caller needs, and so raises if one is missing.
    """
    message = "Another rank has a version of torch that the communication hooks cannot use. {}"
    require_agreement(lambda: check_torch(read_names), lambda *_: "fine", group, device, message)


def require_agreement(
    read: Callable[[], _Value],
    describe: Callable[[_Value, bool], str],
    group: dist.ProcessGroup,
    device: torch.device,
    message: str,
) -> _Value:
    """
    Calls `read` on this rank, and returns the result once it is known to be the same on all ranks of `group`.

    Every rank must call this function, and it blocks. If the values differ, every rank raises `ValueError`. If `read`
    raises on a rank, that rank raises the same error, and the other ranks raise a `ValueError` that quotes it. Ranks
    that run different releases of accelerate raise too.

    Args:
        describe: Turns the value into text. `describe(value, True)` gives the complete text, which the ranks compare.
            `describe(value, False)` gives the text for the error message.
        device: The device on which the ranks communicate.
        message: The text of the error. Its `{}` is replaced by a list of which rank has which value.
    """
    return agree_and_gather(read, describe, group, device, message, lambda value: b"")[0]


def agree_and_gather(
    read: Callable[[], _Value],
    describe: Callable[[_Value, bool], str],
    group: dist.ProcessGroup,
    device: torch.device,
    message: str,
    note: Callable[[_Value], bytes],
) -> tuple[_Value, list[bytes]]:
    """
    Checks that `read` gives the same value on all ranks, and gathers a few extra bytes from each rank in the same
    all-gather.

    Every rank must call this function, and it blocks. Every rank raises if the values differ, if `read` raises on any
    rank, or if the ranks run different releases of accelerate.

    Args:
        describe: Turns the value into text: with `True` the complete text that the ranks compare, and with `False` the
            text for the error message.
        device: The device on which the ranks communicate.
        message: The text of the error for differing values. Its `{}` is replaced by a list of which rank has which
            value.
        note: Returns this rank's extra bytes, given the value. The notes may differ between ranks, but all must have
            the same length, of at most 32 bytes. Sending them along saves a round trip.

    Returns:
        The value, and the list of all ranks' notes in rank order.
    """
    failure, own_note = None, b""
    try:
        value = read()
        own_note = note(value)
        identity, text = describe(value, True), describe(value, False)
    except Exception as error:
        failure, identity, text = error, f"an error: {error}", f"an error: {error}"
    record = hashlib.blake2b(f"{RELEASE} {identity}".encode(errors="replace"), digest_size=_DIGEST_BYTES).digest()
    record += text.encode(errors="replace")[:_TEXT_BYTES].ljust(_TEXT_BYTES) + own_note.ljust(_NOTE_BYTES)
    record += f"{_RELEASE_MARK}{RELEASE}".encode()[:_RELEASE_BYTES].ljust(_RELEASE_BYTES)
    sent = torch.tensor(numpy.frombuffer(record, numpy.uint8), device=device)
    received = sent.new_zeros(dist.get_world_size(group), len(record))
    dist.all_gather(list(received), sent, group=group)
    if failure is not None:
        raise failure
    records = [row.tobytes() for row in received.cpu().numpy()]
    if len(set(releases := list(map(_release_in, records)))) > 1:
        raise ValueError(
            f"The ranks run different releases of accelerate. {_who_has_what(releases, releases)}. Install the same "
            "release of this fork on every machine."
        )
    if len(set(digests := [record[:_DIGEST_BYTES] for record in records])) > 1:
        texts = [record[_DIGEST_BYTES:][:_TEXT_BYTES].decode(errors="replace").strip() for record in records]
        raise ValueError(message.format(_who_has_what(digests, texts)))
    return value, [record[_DIGEST_BYTES + _TEXT_BYTES :][: len(own_note)] for record in records]


def _release_in(record: bytes) -> str:
    """
    Returns which release of accelerate another rank runs, in words for an error message.

    `record` is the 1,024 bytes received from that rank in the all-gather that compares the ranks' settings. The result
    is "accelerate <version>" if the record ends in a version, and otherwise a guess at what the rank runs.
    """
    ending = record[-_RELEASE_BYTES:].decode(errors="replace")
    if ending.startswith(_RELEASE_MARK):
        return ending.strip()
    # A release without the mark ends its record with spaces. Stock accelerate sends no record at all: what has arrived
    # from such a rank is DDP's own all-gather of the number of parameters.
    return "an earlier release of this fork" if ending.isspace() else "stock accelerate, or DDP without accelerate"


def _who_has_what(identities: Sequence[Hashable], texts: Sequence[str]) -> str:
    """
    Returns a text that says which ranks have which value, such as "rank 0, rank 1: int4; rank 2: int8".

    Rank `r` has the value `identities[r]`, which `texts[r]` describes. Ranks with equal values are listed together, up
    to eight of them.
    """
    ranks: dict[Hashable, list[int]] = {}
    for rank, identity in enumerate(identities):
        ranks.setdefault(identity, []).append(rank)
    parts = []
    for alike in ranks.values():
        more = " and more" if len(alike) > 8 else ""
        parts.append(f"{', '.join(f'rank {rank}' for rank in alike[:8])}{more}: {texts[alike[0]]}")
    return "; ".join(parts)
