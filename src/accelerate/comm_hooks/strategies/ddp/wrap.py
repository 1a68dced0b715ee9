"""Wraps a model in DDP, and puts the chosen hook on it."""

from collections.abc import Iterator

import torch
from torch.nn.parallel import DistributedDataParallel

from ...config.handler import Handler
from ...config.settings import Settings
from ...reducers.custom import load_custom_hook
from ...runtime.gloo import is_gloo
from ...runtime.torch_internals import default_group, takes_bucket_list
from ..agreement import require_agreement
from ..caveats import hook_caveats
from .install import install_observer
from .models import PreparedModels
from .strategy import DDPStrategy


def wrap_in_ddp(
    model: torch.nn.Module, handler: Handler | None, device: torch.device, models: PreparedModels, placement: dict
) -> tuple[DistributedDataParallel, Settings]:
    """Returns the DDP model and the settings in force. `placement` holds DDP's arguments about devices."""
    outcome: Settings | Exception = Settings()
    arguments = {}
    try:
        if handler is not None:
            arguments = handler.to_kwargs()
            if (outcome := handler.comm_settings()).built_in is None:
                load_custom_hook(outcome)
    except Exception as error:
        outcome = error
    group = arguments.get("process_group") or default_group()
    settings = require_agreement(outcome, group, device)
    if settings.bucket_cap_mb is not None:
        if "bucket_cap_mb" in arguments or settings.has_hook:
            arguments["bucket_cap_mb"] = settings.bucket_cap_mb
    elif settings.built_in and (settings.has_hook or settings.shard_optimizer) and is_gloo(group, device):
        arguments["bucket_cap_mb"] = cap = settings.built_in.gloo_bucket_cap_mb
        if (first := settings.built_in.gloo_first_buckets_mb) and takes_bucket_list():
            arguments.setdefault("bucket_cap_mb_list", [*first, cap])
    replica = DistributedDataParallel(model, **placement, **arguments)
    models.add(replica)
    if handler is not None:
        handler.register_comm_hook(replica)
    if settings.comm_report or settings.built_in is None:
        install_observer(replica, settings, models)
    return replica, settings


def caveats(
    model: DistributedDataParallel, settings: Settings, strategy: DDPStrategy | None, uses_no_sync: bool
) -> Iterator[str]:
    """What will not work as the user may expect, now that the model is known."""
    if settings.compresses_weights:
        yield "`weights=int8` is idle under DDP, where every rank holds all weights. It is for FSDP2."
    if not settings.has_hook:
        return
    if model.static_graph and uses_no_sync:
        yield "With `static_graph=True`, torch's DDP can accumulate gradients only if `sync_each_batch` is set."
    if settings.name.endswith("powerSGD_hook"):
        yield "torch's PowerSGD hooks can deadlock on gloo when there are several buckets. Use `power_sgd` instead."
    if strategy is not None:
        yield from strategy.exclusion.warnings()
        yield from hook_caveats(settings, strategy.device, (parameter.dtype for parameter in strategy.specs))
