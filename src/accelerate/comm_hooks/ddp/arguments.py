"""
Chooses the arguments for the constructor of `DistributedDataParallel`, and finds those that come too late to apply.
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..config.handler import Handler
from ..config.settings import Settings
from ..runtime.gloo import is_gloo
from ..runtime.torch_internals import takes_bucket_list


def ddp_arguments(handler: Handler | None, settings: Settings, group: dist.ProcessGroup, device: torch.device) -> dict:
    """
    Returns the keyword arguments with which to construct `DistributedDataParallel`.

    They are the arguments of `handler`, the user's `DistributedDataParallelKwargs`. A bucket size in `settings`, the
    resolved communication settings, is used if a hook is set or `handler` gives a size too. If `settings` have no
    bucket size, and a built-in hook or a sharded optimizer runs on gloo, bucket sizes that are faster on gloo are
    added.
    """
    arguments = handler.to_kwargs() if handler else {}
    if settings.bucket_cap_mb is not None:
        if "bucket_cap_mb" in arguments or settings.has_hook:
            arguments["bucket_cap_mb"] = settings.bucket_cap_mb
    elif settings.built_in and (settings.has_hook or settings.acts_on_optimizer) and is_gloo(group, device):
        arguments["bucket_cap_mb"] = cap = settings.built_in.gloo_bucket_cap_mb
        if (first := settings.built_in.gloo_first_buckets_mb) and takes_bucket_list():
            arguments.setdefault("bucket_cap_mb_list", [*first, cap])
    return arguments


def unmet_arguments(model: DistributedDataParallel, handler: Handler | None) -> list[str]:
    """
    Returns the names of the DDP arguments in `handler`, the user's `DistributedDataParallelKwargs`, that differ from
    those with which `model` was constructed.

    This matters if the script has wrapped the model in DDP itself, because those arguments then have no effect. Apart
    from `bucket_cap_mb`, an argument that DDP does not keep as an attribute of the same name is not compared.
    """
    asked = handler.to_kwargs() if handler else {}
    unmet = [name for name, value in asked.items() if getattr(model, name, value) != value]
    if asked.get("bucket_cap_mb") and int(asked["bucket_cap_mb"] * 2**20) != model.bucket_bytes_cap:
        unmet.append("bucket_cap_mb")
    return unmet
