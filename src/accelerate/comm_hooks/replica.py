"""Wraps a model in DDP, and puts the chosen hook on it."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .agreement import require_agreement
from .attachment import Attachment
from .custom import load_custom_hook
from .lifetime import close_with
from .link import is_gloo
from .registration import register
from .registry import REPLICAS, add_replica
from .settings import Settings
from .torch_internals import uses_python_reducer


def wrap_in_ddp(model: torch.nn.Module, handler: Any, device: torch.device, **placement: Any) -> tuple[Any, Settings]:
    outcome: Settings | Exception = Settings()
    arguments = {}
    try:
        if handler is not None:
            arguments, outcome = handler.to_kwargs(), handler.comm_settings()
            if isinstance(outcome, Settings) and outcome.built_in is None:
                load_custom_hook(outcome)
    except Exception as error:
        outcome = error
    group = arguments.get("process_group") or dist.group.WORLD
    settings = require_agreement(outcome, group, device)
    if settings.bucket_cap_mb is not None:
        if "bucket_cap_mb" in arguments or settings.has_hook:
            arguments["bucket_cap_mb"] = settings.bucket_cap_mb
    elif settings.built_in and (settings.has_hook or settings.shard_optimizer) and is_gloo(group, device):
        arguments["bucket_cap_mb"] = settings.built_in.gloo_bucket_cap_mb
    replica = DistributedDataParallel(model, **placement, **arguments)
    add_replica(replica)
    if handler is not None:
        handler.register_comm_hook(replica)
    return replica, settings


def register_hook(model: Any, settings: Settings) -> None:
    if not settings.has_hook:
        return
    if settings.built_in is None:
        _refuse_python_reducer(model)
        register(model, load_custom_hook(settings), settings.name)
    elif model.process_group.size() > 1:
        attach(model, settings)


def attach(model: Any, settings: Settings) -> Attachment:
    _refuse_python_reducer(model)
    if getattr(model, "skip_all_reduce_unused_params", False):
        raise ValueError("A communication hook needs every bucket. Turn `skip_all_reduce_unused_params` off.")
    attachment = Attachment(model, settings)
    close_with(model, attachment.close)
    register(model, attachment, settings.name)
    REPLICAS[model] = attachment
    return attachment


def _refuse_python_reducer(model: Any) -> None:
    if uses_python_reducer(model):
        raise ValueError(
            "Communication hooks and sharded gradients do not work in Dynamo's `python_reducer` mode, which drops "
            "their result. Leave `torch._dynamo.config.optimize_ddp` at its default, or set no hook."
        )
