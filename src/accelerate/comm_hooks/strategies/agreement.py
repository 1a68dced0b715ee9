"""Makes every rank raise if the ranks were given different settings, before a mismatched collective can abort."""

import hashlib

import torch
import torch.distributed as dist

from ..config.settings import Settings
from ..config.table import WITHIN_NODE


_DIGEST_BYTES = 16
_TEXT_BYTES = 1008


def _describe(settings: Settings, with_defaults: bool) -> str:
    text = settings.describe(with_defaults) if settings.compresses else "no hook"
    if settings.within_node != WITHIN_NODE.default and not (settings.compresses and settings.built_in):
        text += f" with within_node={settings.within_node}"
    if settings.bucket_cap_mb is not None and (settings.has_hook or settings.shard_optimizer):
        text += f" with bucket_cap_mb={settings.bucket_cap_mb}"
    return text + " with shard_optimizer" * settings.shard_optimizer + " with comm_report" * settings.comm_report


def require_agreement(outcome: Settings | Exception, group: dist.ProcessGroup, device: torch.device) -> Settings:
    """Returns the settings if all ranks have the same. `outcome` is this rank's, or the error from reading them."""
    if isinstance(outcome, Settings):
        identity, text = _describe(outcome, with_defaults=True), _describe(outcome, with_defaults=False)
    else:
        identity = text = f"an error: {outcome}"
    record = hashlib.blake2b(identity.encode(errors="replace"), digest_size=_DIGEST_BYTES).digest()
    record += text.encode(errors="replace")[:_TEXT_BYTES].ljust(_TEXT_BYTES)
    sent = torch.tensor(list(record), dtype=torch.uint8, device=device)
    received = sent.new_empty(dist.get_world_size(group), len(record))
    dist.all_gather(list(received), sent, group=group)
    if isinstance(outcome, Exception):
        raise outcome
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
        raise ValueError(
            f"The ranks have different DDP communication settings. {who}. Give every machine the same config file, "
            "flags and ACCELERATE_DDP_* variables, except ACCELERATE_DDP_NODE."
        )
    return outcome
