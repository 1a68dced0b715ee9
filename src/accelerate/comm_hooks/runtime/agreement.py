"""Makes every rank raise if the ranks disagree on something, before a mismatched collective can abort."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from pkgutil import resolve_name
from typing import TypeVar

import numpy
import torch
import torch.distributed as dist

from .torch_internals import check_torch


_DIGEST_BYTES = 16
# Together they take 1,024 bytes in every release, or the all-gather that is to compare releases would abort.
_TEXT_BYTES, _NOTE_BYTES, _RELEASE_BYTES = 912, 32, 64
_RELEASE_MARK = "accelerate "
# Found by name, since importing the top package would make this layer depend on all others.
RELEASE: str = resolve_name("accelerate:__version__")
_Value = TypeVar("_Value")


def require_torch(
    group: dist.ProcessGroup, device: torch.device, read_names: Callable[[], object] = lambda: None
) -> None:
    """Raises on every rank if any rank's torch lacks a private name that the core or `read_names` reads."""
    message = "Another rank's torch will not do. {}"
    require_agreement(lambda: check_torch(read_names), lambda *_: "fine", group, device, message)


def require_agreement(
    read: Callable[[], _Value],
    describe: Callable[[_Value, bool], str],
    group: dist.ProcessGroup,
    device: torch.device,
    message: str,
) -> _Value:
    """
    Returns what `read` gives. If it raises on any rank, or the ranks' values differ, every rank raises.

    Args:
        describe: Gives a value as text: in full, to compare, or else for people to read.
        message: The error, with `{}` where it says which rank has what.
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
    As `require_agreement`, but each rank also sends a note in the same all-gather, which saves a round trip.

    Args:
        note: Makes this rank's note from the value. The notes may differ, but all must have the same small length.

    Returns:
        The value, and each rank's note.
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
    """Names the accelerate that has sent `record`."""
    ending = record[-_RELEASE_BYTES:].decode(errors="replace")
    if ending.startswith(_RELEASE_MARK):
        return ending.strip()
    # Earlier releases pad their text with spaces. Stock sends no record: its DDP is counting parameters by now.
    return "an earlier release of this fork" if ending.isspace() else "stock accelerate, or DDP without accelerate"


def _who_has_what(identities: Sequence[Hashable], texts: Sequence[str]) -> str:
    """As in "rank 0, rank 1: int4; rank 2: int8". Both arguments are by rank, and equal identities share a text."""
    ranks: dict[Hashable, list[int]] = {}
    for rank, identity in enumerate(identities):
        ranks.setdefault(identity, []).append(rank)
    parts = []
    for alike in ranks.values():
        more = " and more" if len(alike) > 8 else ""
        parts.append(f"{', '.join(f'rank {rank}' for rank in alike[:8])}{more}: {texts[alike[0]]}")
    return "; ".join(parts)
