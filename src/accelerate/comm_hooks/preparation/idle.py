"""
Says which of an `Accelerator`'s settings take no effect. `prepare` can tell that with one process, and where no hook
can run. Every other cause shows when an optimizer steps.
"""

import os
import weakref
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim import Optimizer

from ..config.settings import Settings
from ..config.table import FEATURE_FIELDS, PARALLELISMS
from ..handle import Handle
from ..runtime.notices import Notices
from ..runtime.optimizers import listen_to_steps
from . import deepspeed
from .registry import process_registry


if TYPE_CHECKING:
    from ...accelerator import Accelerator


def settings_of(accelerator: "Accelerator") -> Settings:
    return Settings() if accelerator.ddp_handler is None else accelerator.ddp_handler.comm_settings()


def parallelism_of(accelerator: "Accelerator") -> str:
    """Names what averages the gradients. A lone process counts as DDP."""
    kind = accelerator.distributed_type.value
    if (config := accelerator.parallelism_config) and config.tp_enabled and not accelerator.is_fsdp2:
        # Trainer describes in this way a model that has sharded itself, as `distributed_config` makes it.
        return "FSDP2" if config.dp_shard_enabled and "FSDP2" in PARALLELISMS else "tensor parallelism"
    names = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "FSDP": f"FSDP{1 + accelerator.is_fsdp2}"}
    return "DDP" if kind == "NO" or kind.startswith("MULTI_") else names.get(kind, kind)


def refuse_ddp_fields(settings: Settings, parallelism: str) -> None:
    """Raises if a field is set that works only under DDP. `parallelism` names what is used in place of DDP."""
    for name in settings.needs_ddp:
        raise ValueError(
            f"`{name}` works with DDP only, and {parallelism} manages gradients and optimizer state itself. Turn "
            f"`{name}` off."
        )


def report_idle_settings(accelerator: "Accelerator", notices: Notices) -> None:
    """Where a model gets a handle, that reports instead, once the ranks have compared their settings."""
    parallelism = parallelism_of(accelerator)
    if parallelism == "DDP" and accelerator.num_processes > 1:
        return
    settings = settings_of(accelerator)
    if parallelism == "DDP":
        return _report_one_process(settings, notices)
    refuse_ddp_fields(settings, parallelism)
    if parallelism in PARALLELISMS:
        return
    notices.warn(*settings.notices)
    if settings.compresses and parallelism == "DeepSpeed":
        deepspeed.pass_hook_on(accelerator.deepspeed_plugin.deepspeed_config, settings, notices)
    elif settings.compresses:
        remedy = " It works with `fsdp_version: 2`." * (parallelism == "FSDP1" and "FSDP2" in PARALLELISMS)
        notices.warn(f"The DDP communication hook {settings.describe()} has no effect under {parallelism}.{remedy}")
    for name in settings.fields:
        notices.warn(f"`ddp_{name}` has no effect under {parallelism}. It works with {' and '.join(PARALLELISMS)}.")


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


def _trains(optimizer: Optimizer, parameters: list[Tensor]) -> bool:
    """Whether a step is real. `torch.distributed.checkpoint` takes one at a rate of zero, to create the state."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    is_still = all(type(rate) in (int, float) and rate == 0 for rate in rates)
    return not is_still and any(parameter.grad is not None for parameter in parameters)


class IdleWatch:
    """
    Warns once if an optimizer steps while nothing has acted on a setting.

    It goes by the outcome, so it needs no list of the ways in which a script can train around `prepare`. The first
    real step of any optimizer decides, and the watch does nothing after that.

    Args:
        handles: Those that the accelerator has made so far. The collection may grow.

    Attributes:
        is_over: Whether the watch has decided, or `prepare` has said already why the settings are idle.
    """

    def __init__(self, accelerator: "Accelerator", handles: Collection[Handle], notices: Notices) -> None:
        self._accelerator, self._handles, self._notices = weakref.ref(accelerator), handles, notices
        self.is_over = False
        # What the hooks of earlier models have done until now says nothing about this accelerator's settings.
        for handle in process_registry().handles():
            handle.meter.totals(reset=True, reader=self)
        listen_to_steps(self)

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        return

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        if self.is_over or (accelerator := self._accelerator()) is None or not _trains(optimizer, parameters):
            return
        # An optimizer that trains only another accelerator's models says nothing about this accelerator's settings.
        owners = process_registry().owners(parameters)
        if owners and self._handles and not any(handle in self._handles for handle in owners):
            return
        self.is_over = True
        if idle := list(self._idle_settings(settings_of(accelerator), parameters)):
            self._notices.warn(
                f"An optimizer has stepped, but nothing has acted on {' or '.join(idle)}. Pass the model and its "
                "optimizer to `Accelerator.prepare`, and train the ones that it returns. The settings act only on "
                f"the gradients that {' or '.join(PARALLELISMS)} averages, not on those that the script averages "
                "itself."
            )

    def _idle_settings(self, settings: Settings, parameters: list[Tensor]) -> Iterator[str]:
        registry = process_registry()
        # DDP's handles have a more exact warning for a step on gradients that have gone around them.
        owners = [handle for handle in registry.owners(parameters) if handle.parallelism == "DDP"]
        acting = [each for each in registry.handles() if each.meter.totals(reader=self)["steps"] or each in owners]
        # If `prepare` has made a handle and has not given it the hook, it has said why.
        is_explained = any(not handle.has_hook for handle in self._handles)
        if settings.has_hook and not is_explained and not any(handle.has_hook for handle in acting):
            yield f"the DDP communication hook {settings.name}"
        if not (self._handles or acting):
            yield from (f"`{name}={value}`" for name, value in settings.compressing_options.items())
        if settings.bucket_cap_mb is not None and not self._handles:
            yield "`bucket_cap_mb`"
        for name in settings.fields:
            if (field := FEATURE_FIELDS[name]).acts_on_optimizer:
                has_acted = bool(registry.spread_states)
            else:
                has_acted = any(name in handle.settings.fields for handle in acting)
            if not has_acted and (field.needs_ddp or field.needs_model):
                yield f"`ddp_{name}`"
