"""Says which of an `Accelerator`'s settings cannot take effect: with one process, or where no hook can run."""

import os
from typing import TYPE_CHECKING

from . import deepspeed
from .config.settings import Settings
from .config.table import HANDLES
from .notices import Notices


if TYPE_CHECKING:
    from ..accelerator import Accelerator


def settings_of(accelerator: "Accelerator") -> Settings:
    return Settings() if accelerator.ddp_handler is None else accelerator.ddp_handler.comm_settings()


def parallelism_of(accelerator: "Accelerator") -> str:
    """Names what averages the gradients. A lone process counts as DDP."""
    kind = accelerator.distributed_type.value
    if accelerator.parallelism_config and accelerator.parallelism_config.tp_enabled and not accelerator.is_fsdp2:
        return "tensor parallelism"
    names = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "FSDP": f"FSDP{1 + accelerator.is_fsdp2}"}
    return "DDP" if kind == "NO" or kind.startswith("MULTI_") else names.get(kind, kind)


def report_idle_settings(accelerator: "Accelerator", notices: Notices) -> None:
    """Where a model gets a handle, that reports instead, once the ranks have compared their settings."""
    parallelism = parallelism_of(accelerator)
    if parallelism == "DDP" and accelerator.num_processes > 1:
        return
    settings = settings_of(accelerator)
    if parallelism == "DDP":
        return _report_one_process(settings, notices)
    for name in settings.needs_ddp:
        raise ValueError(
            f"`{name}` works with DDP only, and {parallelism} manages gradients and optimizer state itself. Turn "
            f"`{name}` off."
        )
    if parallelism in HANDLES:
        return
    notices.warn(*settings.notices)
    if settings.compresses and parallelism == "DeepSpeed":
        deepspeed.pass_hook_on(accelerator.deepspeed_plugin.deepspeed_config, settings, notices)
    elif settings.compresses:
        remedy = " It works with `fsdp_version: 2`." * (parallelism == "FSDP1" and "FSDP2" in HANDLES)
        notices.warn(f"The DDP communication hook {settings.describe()} has no effect under {parallelism}.{remedy}")
    for name in settings.fields:
        notices.warn(f"`ddp_{name}` has no effect under {parallelism}. It works with {' and '.join(HANDLES)}.")


def _report_one_process(settings: Settings, notices: Notices) -> None:
    reason = "there is only one process. For more, launch with `--multi_gpu` or `--cpu`, and `--num_processes`."
    if os.environ.get("WORLD_SIZE", "") not in ("", "1"):
        reason = (
            "the launcher's processes formed no group, and each trains alone. On CPUs, set ACCELERATE_USE_CPU=true."
        )
    notices.warn(*settings.notices)
    if settings.compresses:
        notices.say(f"DDP communication hook: {settings.name} is idle, as {reason}")
    for name in settings.fields:
        notices.say(f"`ddp_{name}` is idle, as {reason}")
