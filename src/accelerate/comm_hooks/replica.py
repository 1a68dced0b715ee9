"""Wraps a model in DDP, and puts the chosen hook on it."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .agreement import require_agreement
from .custom import load_custom_hook
from .link import is_gloo
from .registry import add_replica
from .settings import Settings
from .torch_internals import takes_bucket_list


def wrap_in_ddp(model: torch.nn.Module, handler: Any, device: torch.device, **placement: Any) -> tuple[Any, Settings]:
    outcome: Settings | Exception = Settings()
    arguments = {}
    try:
        if handler is not None:
            arguments = handler.to_kwargs()
            if (outcome := handler.comm_settings()).built_in is None:
                load_custom_hook(outcome)
    except Exception as error:
        outcome = error
    group = arguments.get("process_group") or dist.group.WORLD
    settings = require_agreement(outcome, group, device)
    if settings.bucket_cap_mb is not None:
        if "bucket_cap_mb" in arguments or settings.has_hook:
            arguments["bucket_cap_mb"] = settings.bucket_cap_mb
    elif settings.built_in and (settings.has_hook or settings.shard_optimizer) and is_gloo(group, device):
        arguments["bucket_cap_mb"] = cap = settings.built_in.gloo_bucket_cap_mb
        if (first := settings.built_in.gloo_first_buckets_mb) and takes_bucket_list():
            arguments.setdefault("bucket_cap_mb_list", [*first, cap])
    replica = DistributedDataParallel(model, **placement, **arguments)
    add_replica(replica)
    if handler is not None:
        handler.register_comm_hook(replica)
    return replica, settings
