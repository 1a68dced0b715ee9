"""
Tells the user which of an `Accelerator`'s communication settings are idle, which means that they have no effect.

Two causes are known when `prepare` is called: there is only one process, or the kind of parallel training cannot run a
hook. `report_idle_settings` reports those two. `IdleWatch` finds every other cause at the first optimizer step.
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
    """
    Returns the accelerator's communication settings: its hook, the hook's options, the bucket size and so on.

    They come from the accelerator's `DistributedDataParallelKwargs`, and are the defaults if it has none. Raises
    `ValueError` if the settings are invalid.
    """
    return Settings() if accelerator.ddp_handler is None else accelerator.ddp_handler.comm_settings()


def parallelism_of(accelerator: "Accelerator") -> str:
    """
    Returns the kind of parallel training, such as "DDP", "FSDP2" or "DeepSpeed". A single process counts as "DDP".
    """
    kind = accelerator.distributed_type.value
    if (config := accelerator.parallelism_config) and config.tp_enabled and not accelerator.is_fsdp2:
        # transformers' Trainer sets such a config for a model that was loaded with `distributed_config`, and so is
        # sharded already.
        return "FSDP2" if config.dp_shard_enabled and "FSDP2" in PARALLELISMS else "tensor parallelism"
    fsdp = "FSDP2" if accelerator.is_fsdp2 else "FSDP1"
    names = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "FSDP": fsdp}
    return "DDP" if kind == "NO" or kind.startswith("MULTI_") else names.get(kind, kind)


def refuse_ddp_fields(settings: Settings, parallelism: str) -> None:
    """
    Raises `ValueError` if `settings` turn on something that works only under DDP, such as `shard_optimizer`.

    Call it only when DDP is not in use. `parallelism` names what is used instead, such as "FSDP2", for the message.
    """
    if settings.needs_ddp:
        name = settings.needs_ddp[0]
        raise ValueError(
            f"`{name}` works with DDP only, and {parallelism} manages gradients and optimizer state itself. Turn "
            f"`{name}` off."
        )


def report_idle_settings(accelerator: "Accelerator", notices: Notices) -> None:
    """
    Tells the user which communication settings have no effect, because there is only one process or because the kind
    of parallel training supports no hooks. `notices` shows the messages, on the main rank.

    `Accelerator.prepare` calls this function. Under DeepSpeed, a choice of `fp16` or `bf16` is written into
    DeepSpeed's `communication_data_type`, if that is unset. The function raises if a setting that needs DDP, such as
    `shard_optimizer`, is on under another kind of parallel training.

    With several processes under DDP or FSDP2, nothing is reported here. The warnings are shown when the model's hook
    is installed, after the ranks have compared their settings.
    """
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
        remedy = " It works with `fsdp_version: 2`." if parallelism == "FSDP1" and "FSDP2" in PARALLELISMS else ""
        notices.warn(f"The DDP communication hook {settings.describe()} has no effect under {parallelism}.{remedy}")
    for name in settings.fields:
        notices.warn(f"`ddp_{name}` has no effect under {parallelism}. It works with {' and '.join(PARALLELISMS)}.")


def _report_one_process(settings: Settings, notices: Notices) -> None:
    """
    Prints that each communication setting that is turned on, such as a hook, has no effect in a single process.

    The message says how to get several processes. The warnings that `settings` already carry are shown too. `notices`
    shows each text only once. With default settings, nothing is printed.
    """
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


def _is_training_step(optimizer: Optimizer, parameters: list[Tensor]) -> bool:
    """
    Returns whether an optimizer step trains: some parameter has a gradient, and not all learning rates are zero.

    `torch.distributed.checkpoint` takes a step at a learning rate of zero, only to create the optimizer's state.
    """
    rates = [group.get("lr") for group in optimizer.param_groups]
    all_rates_are_zero = all(type(rate) in (int, float) and rate == 0 for rate in rates)
    return not all_rates_are_zero and any(parameter.grad is not None for parameter in parameters)


class IdleWatch:
    """
    Warns once if training has begun and a communication setting has had no effect.

    This happens when, for example, a script sets a hook but trains a model that it never passed to `prepare`. The
    watch checks whether each setting has been used, so it needs no list of the ways in which a script can bypass
    `prepare`. It checks once, after the first optimizer step that has gradients and a learning rate other than zero,
    and does nothing afterwards. Steps on the models of other accelerators do not count once this accelerator has
    prepared a model.

    Args:
        handles: The objects that manage the communication hooks of the models that the accelerator has prepared, one
            for each model. The collection may grow later.
        notices: Shows the warning, on the main rank.

    Attributes:
        is_over: Whether the check has been made, or `prepare` has said already why the settings have no effect.
    """

    def __init__(self, accelerator: "Accelerator", handles: Collection[Handle], notices: Notices) -> None:
        self._accelerator, self._handles, self._notices = weakref.ref(accelerator), handles, notices
        self.is_over = self._had_gradients = False
        # What the hooks of earlier models have done until now says nothing about this accelerator's settings.
        for handle in process_registry().handles():
            handle.counters.totals(reset=True, reader=self)
        listen_to_steps(self)

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        # A step may clear its gradients. One with a closure makes them, so `after_step` looks again.
        self._had_gradients = not self.is_over and _is_training_step(optimizer, parameters)

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        if (
            self.is_over
            or (accelerator := self._accelerator()) is None
            or not (self._had_gradients or _is_training_step(optimizer, parameters))
        ):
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
        """
        Yields a phrase for each communication setting that is turned on but has had no effect so far.

        The phrases, such as "the DDP communication hook int8", go into a warning. `parameters` belong to the optimizer
        that has just stepped.
        """
        registry = process_registry()
        # A DDP handle that owns these parameters counts as acting. If their gradients have bypassed DDP, that handle
        # gives a more specific warning itself.
        owners = [handle for handle in registry.owners(parameters) if handle.parallelism == "DDP"]
        acting = [each for each in registry.handles() if each.counters.totals(reader=self)["steps"] or each in owners]
        # If `prepare` has made a handle without installing the hook, `prepare` has told the user why.
        is_explained = any(not handle.has_hook for handle in self._handles)
        if settings.has_hook and not is_explained and not any(handle.has_hook for handle in acting):
            yield f"the DDP communication hook {settings.name}"
        if not (self._handles or acting):
            yield from (f"`{name}={value}`" for name, value in settings.compressing_options.items())
        sizes_in_use = [handle.settings.bucket_cap_mb for handle in acting]
        if settings.bucket_cap_mb not in (None, *sizes_in_use) and not self._handles:
            yield "`bucket_cap_mb`"
        for name in settings.fields:
            if (field := FEATURE_FIELDS[name]).acts_on_optimizer:
                has_acted = bool(registry.spread_states)
            else:
                has_acted = any(name in handle.settings.fields for handle in acting)
            if not has_acted and (field.needs_ddp or field.needs_model):
                yield f"`ddp_{name}`"
