"""Makes every rank raise if the ranks were given different settings, before a mismatched collective can abort."""

import hashlib
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from .config.custom import load_custom_hook
from .config.settings import Settings
from .config.table import OPTIONS
from .runtime.torch_internals import check_torch


_DIGEST_BYTES = 16
_TEXT_BYTES = 1008
_Value = TypeVar("_Value")


def _describe(settings: Settings, in_full: bool) -> str:
    parts = [settings.describe(with_defaults=in_full) if settings.compresses else "no hook"]
    if not settings.compresses:
        parts += [f"{name}={value}" for name, value in settings.options.items() if value != OPTIONS[name].default]
    if settings.bucket_cap_mb is not None and (settings.has_hook or settings.acts_on_optimizer):
        parts.append(f"bucket_cap_mb={settings.bucket_cap_mb}")
    parts += [name if value is True else f"{name}={value}" for name, value in settings.fields.items()]
    return " with ".join(parts)


def agreed_settings(read: Callable[[], Settings], group: dist.ProcessGroup, device: torch.device) -> Settings:
    """Returns what `read` gives, if that is the same on all ranks, and each can load any hook of the user's."""

    def read_and_check() -> Settings:
        if (settings := read()).built_in is None:
            load_custom_hook(settings)
        return settings

    message = (
        "The ranks have different DDP communication settings. {}. Give every machine the same config file, flags and "
        "ACCELERATE_DDP_* variables, except ACCELERATE_DDP_NODE."
    )
    return require_agreement(read_and_check, _describe, group, device, message)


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
    failure = None
    try:
        value = read()
        identity, text = describe(value, True), describe(value, False)
    except Exception as error:
        failure, identity, text = error, f"an error: {error}", f"an error: {error}"
    record = hashlib.blake2b(identity.encode(errors="replace"), digest_size=_DIGEST_BYTES).digest()
    record += text.encode(errors="replace")[:_TEXT_BYTES].ljust(_TEXT_BYTES)
    sent = torch.tensor(list(record), dtype=torch.uint8, device=device)
    received = sent.new_empty(dist.get_world_size(group), len(record))
    dist.all_gather(list(received), sent, group=group)
    if failure is not None:
        raise failure
    ranks: dict[bytes, list[int]] = {}
    records = [row.tobytes() for row in received.cpu().numpy()]
    for rank, record in enumerate(records):
        ranks.setdefault(record[:_DIGEST_BYTES], []).append(rank)
    if len(ranks) > 1:
        who = "; ".join(
            f"{', '.join(f'rank {rank}' for rank in alike[:8])}{' and more' * (len(alike) > 8)}: "
            + records[alike[0]][_DIGEST_BYTES:].decode(errors="replace").strip()
            for alike in ranks.values()
        )
        raise ValueError(message.format(who))
    return value
