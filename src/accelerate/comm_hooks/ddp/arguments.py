"""Chooses the arguments of `DistributedDataParallel`, and says which do not suit a model."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..config.handler import Handler
from ..config.settings import Settings
from ..runtime.gloo import is_gloo
from ..runtime.torch_internals import takes_bucket_list


def ddp_arguments(handler: Handler | None, settings: Settings, group: dist.ProcessGroup, device: torch.device) -> dict:
    """The handler's, with the bucket sizes that suit the hook unless one was given."""
    arguments = handler.to_kwargs() if handler else {}
    if settings.bucket_cap_mb is not None:
        if "bucket_cap_mb" in arguments or settings.has_hook:
            arguments["bucket_cap_mb"] = settings.bucket_cap_mb
    elif settings.built_in and (settings.has_hook or settings.acts_on_optimizer) and is_gloo(group, device):
        arguments["bucket_cap_mb"] = cap = settings.built_in.gloo_bucket_cap_mb
        if (first := settings.built_in.gloo_first_buckets_mb) and takes_bucket_list():
            arguments.setdefault("bucket_cap_mb_list", [*first, cap])
    return arguments


def caveats(
    model: DistributedDataParallel, handler: Handler | None, settings: Settings, uses_no_sync: bool
) -> Iterator[str]:
    """What will not work as the user may expect. The script may have wrapped `model` itself, with other arguments."""
    in_force = {**vars(model), "bucket_cap_mb": round(model.bucket_bytes_cap / 2**20, 5)}
    asked = handler.to_kwargs() if handler else {}
    if "bucket_cap_mb" in asked:
        asked["bucket_cap_mb"] = round(int(asked["bucket_cap_mb"] * 2**20) / 2**20, 5)
    if unmet := [name for name, value in asked.items() if in_force.get(name, value) != value]:
        yield f"`{'`, `'.join(unmet)}` has no effect on a model that is wrapped already. Pass it to DDP itself."
    if settings.has_hook and model.static_graph and uses_no_sync:
        yield "With `static_graph=True`, torch's DDP can accumulate gradients only if `sync_each_batch` is set."
