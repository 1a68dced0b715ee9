"""
Connects an `Accelerator` to the communication hooks. `Accelerator` calls into this package mostly through
`CommSession`.

A pickled `Accelerator` refers to `CommSession` by its import path, so this module must not move.
"""

import weakref
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .checkpoint.omissions import BareSaveWatch
from .checkpoint.optimizers import restore_pending
from .config.settings import Settings
from .config.table import PARALLELISMS
from .ddp.arguments import ddp_arguments, unmet_arguments
from .ddp.handle import DDPHandle
from .ddp.start_up import wrap_without_full_broadcast
from .handle import Handle
from .preparation.agreed_settings import agreed_settings
from .preparation.handles import handle_class_for, handle_classes, start_handle, tell_features
from .preparation.idle import IdleWatch, parallelism_of, refuse_ddp_fields, report_idle_settings, settings_of
from .preparation.registry import process_registry
from .runtime.lifetime import let_gloo_finish_at_exit
from .runtime.notices import Notices
from .runtime.optimizers import listen_to_steps
from .runtime.stats import summarize
from .runtime.torch_internals import default_group, without_compilation


if TYPE_CHECKING:
    from ..accelerator import Accelerator


class _LossScale:
    """
    A callable that returns the current loss scale of an accelerator's `GradScaler`, or 1 if there is no scaler or the
    scale has fallen to zero.

    The scaler is looked up at each call, because a script may assign it after `prepare`. The last scaler found is
    remembered, because training may go on after the `Accelerator` has been garbage-collected.
    """

    def __init__(self, accelerator: "Accelerator") -> None:
        self._accelerator = weakref.ref(accelerator)
        self._scaler = accelerator.scaler

    def __call__(self) -> float:
        self._scaler = getattr(self._accelerator(), "scaler", self._scaler)
        # Repeated overflows can halve the scale down to zero. All gradients are zero then, so 1 serves as well and can
        # be divided by.
        return (self._scaler is not None and self._scaler.get_scale()) or 1.0


class CommSession:
    """
    Installs the chosen communication hook on each model that one `Accelerator` prepares, and keeps track of each such
    model's `Handle`, the object that owns the model's hook and statistics.

    Each `Accelerator` makes one session. A pickled session tracks no models when it is loaded.
    """

    def __init__(self) -> None:
        self.notices = Notices(is_main=True)
        self._handles: weakref.WeakSet[Handle] = weakref.WeakSet()
        # Maps each inner module to its DDP wrapper, and so keeps the wrapper and its hook alive until `free_memory`.
        # Otherwise a save after `model = unwrap_model(model)` would find the hook's state gone.
        self._kept: dict[nn.Module, nn.Module] = {}
        self._bare_saves = BareSaveWatch()
        self._idle_watch: IdleWatch | None = None

    def __reduce__(self) -> tuple:
        return CommSession, ()

    def watch_for_idle_settings(self, accelerator: "Accelerator") -> None:
        """
        Arranges for a warning if an optimizer steps while a communication setting has had no effect.

        That happens, for example, if the script trains a model that it never prepared. So this method is called when
        the accelerator is made, as well as by each `prepare`.

        Does nothing if the warning is arranged already, if the accelerator has no communication setting, or if it uses
        neither DDP nor FSDP2.
        """
        if (
            self._idle_watch is None
            and accelerator.ddp_handler is not None
            and parallelism_of(accelerator) in PARALLELISMS
        ):
            self.notices.is_main = accelerator.is_main_process
            # An invalid setting is ignored here. `prepare` raises it on every rank, even if only one rank has it.
            with suppress(ValueError):
                settings = settings_of(accelerator)
                if settings.compresses or settings.fields or settings.bucket_cap_mb is not None:
                    self._idle_watch = IdleWatch(accelerator, self._handles, self.notices)

    def check(self, accelerator: "Accelerator") -> None:
        """
        Tells the user about communication settings that cannot take effect in this run, such as a hook with only one
        process.

        Most such settings get a message. A setting that works only with DDP raises under any other kind of
        parallelism. `Accelerator` calls this method whenever it prepares something.
        """
        self.notices.is_main = accelerator.is_main_process
        if accelerator.num_processes > 1:
            let_gloo_finish_at_exit()
        report_idle_settings(accelerator, self.notices)
        self.watch_for_idle_settings(accelerator)
        if self._idle_watch is not None and accelerator.num_processes == 1:
            # The message above has explained why the settings are idle, so no warning needs to follow at a step.
            self._idle_watch.is_over = True

    def wrap_model(self, accelerator: "Accelerator", model: nn.Module, **placement: object) -> nn.Module:
        """
        Wraps `model` in DDP unless it is wrapped already, installs the communication hook that the accelerator's
        settings name, if any, and returns the wrapped model. If the settings ask for no compression, a hook from an
        earlier `comm_hooks.attach` stays in place.

        `Accelerator.prepare_model` calls this method on every rank. It blocks until the ranks have compared their
        settings, and raises on every rank if the settings differ.

        Args:
            placement: DDP's arguments `device_ids` and `output_device`, if the model needs them.
        """
        handler, replica = accelerator.ddp_handler, without_compilation(model)
        if isinstance(replica, DistributedDataParallel):
            settings = agreed_settings(lambda: settings_of(accelerator), *DDPHandle.peers_of(replica))
            for name in unmet_arguments(replica, handler):
                self.notices.warn(f"`{name}` has no effect on a model that is wrapped already. Pass it to DDP itself.")
        else:
            group = getattr(handler, "process_group", None) or default_group()
            settings = agreed_settings(lambda: settings_of(accelerator), group, accelerator.device)
            self._kept.pop(model, None)
            arguments = ddp_arguments(handler, settings, group, accelerator.device) | placement
            # A user who asks for less traffic probably has a slow link, on which DDP's initial broadcast takes long.
            is_link_slow = settings.compresses or bool(settings.needs_ddp)
            model = replica = (
                wrap_without_full_broadcast(model, arguments)
                if is_link_slow
                else DistributedDataParallel(model, **arguments)
            )
        accumulation = accelerator.gradient_state
        uses_no_sync = accumulation.num_steps > 1 and not accumulation.plugin_kwargs.get("sync_each_batch")
        if settings.has_hook and replica.static_graph and uses_no_sync:
            self.notices.warn(
                "With `static_graph=True`, torch's DDP can accumulate gradients only if `sync_each_batch` is set."
            )
        if (handle := self._adopt(replica, settings)) is None:
            handle = DDPHandle(replica, settings, self.notices)
            # The hook is installed through the handler's method, because a subclass may override that method to
            # register a hook of its own.
            start_handle(handle, replica, lambda: handler.register_comm_hook(replica) if handler else None)
        self.track(accelerator, handle)
        for optimizer in prepared_optimizers(accelerator):
            restore_pending(optimizer)
        return model

    def attach_if_sharded(self, accelerator: "Accelerator", model: nn.Module) -> None:
        """
        Installs the accelerator's communication hook on a model that FSDP2 had sharded before the model reached
        `prepare_model`. Does nothing for any other model, with one process, or if this accelerator has set the model
        up already.

        transformers' `from_pretrained(distributed_config=...)` returns such a model. Trainer prepares that model in
        evaluation mode and then trains it, so the hook is installed whether or not `evaluation_mode` is set.
        """
        model = without_compilation(model)
        if accelerator.num_processes > 1 and process_registry().handle_of(model) not in self._handles:
            if (handle_class := handle_class_for(model)) and handle_class is not DDPHandle:
                self.attach(accelerator, model, handle_class.parallelism)

    def attach(self, accelerator: "Accelerator", model: nn.Module, parallelism: str | None = None) -> None:
        """
        Installs the communication hook that the accelerator's settings name, if any, on a model that does not use DDP,
        such as an FSDP2 model.

        If the settings ask for no compression, a hook from an earlier `comm_hooks.attach` stays in place. Every rank
        must call this method. It raises if the ranks' settings differ, or if a setting works only with DDP.

        Args:
            parallelism: The model's kind of parallelism, such as "FSDP2". Defaults to the accelerator's.
        """
        handle_class = handle_classes()[parallelism or parallelism_of(accelerator)]
        model = without_compilation(model)
        settings = agreed_settings(lambda: settings_of(accelerator), *handle_class.peers_of(model))
        refuse_ddp_fields(settings, handle_class.parallelism)
        if (handle := self._adopt(model, settings)) is None:
            handle = new = handle_class(model, settings, self.notices)
            start_handle(new, model, lambda: new.install_hook(settings))
        if handle.has_hook and accelerator.parallelism_config and accelerator.parallelism_config.cp_enabled:
            self.notices.warn(
                f"The traffic of context parallelism stays exact. The hook acts only on {handle.parallelism}'s."
            )
        self.track(accelerator, handle)

    def _adopt(self, model: nn.Module, settings: Settings) -> Handle | None:
        """
        Returns the `Handle` (the owner of a model's communication hook) that `model` has already, as from an earlier
        `attach`, so that `prepare` leaves that hook in place.

        The settings of optional features in `settings`, such as `comm_report`, replace those of the handle and are
        applied. Returns `None`, and changes nothing, if the caller must make a new handle: if the model has none, or
        if `settings` ask for a hook or other compression themselves.
        """
        if settings.compresses or (handle := process_registry().handle_of(model)) is None:
            return None
        handle.settings, handle.notices = replace(handle.settings, fields=settings.fields), self.notices
        self.notices.warn(*settings.notices)
        tell_features(handle)
        return handle

    def track(self, accelerator: "Accelerator", handle: Handle) -> None:
        """
        Records that `handle`, the object that owns one model's communication hook, belongs to this accelerator.
        `Accelerator.comm_stats` then includes the model's statistics.

        A hook that keeps state between steps also gets access to the mixed-precision loss scale, and a warning is set
        up for checkpoints that leave the state out. A DDP wrapper whose gradients go through a built-in hook is kept
        alive until `Accelerator.free_memory`.
        """
        self._handles.add(handle)
        if handle.has_state:
            handle.loss_scale = _LossScale(accelerator)
            listen_to_steps(self._bare_saves)
        if handle.averager is not None and (model := handle.model()) is not None:
            self._kept[model.get_submodule("module")] = model

    def add_optimizer(self, accelerator: "Accelerator", optimizer: Optimizer) -> None:
        """
        Registers an optimizer that is being prepared, so that its state dict also saves and loads the communication
        hook's state for the models that it trains. This happens only under DDP.

        Hook state that was loaded with the optimizer earlier is restored now, if the model has its hook. Under any
        kind of parallelism, the user is first told about communication settings that cannot take effect.
        """
        self.check(accelerator)
        if parallelism_of(accelerator) == "DDP":
            process_registry().optimizers.add(optimizer)
            restore_pending(optimizer)

    def expect_local_steps(self, accelerator: "Accelerator") -> None:
        """
        Adjusts the warnings for `LocalSGD`, which calls this method when it starts to skip the averaging of gradients.

        If a communication hook is set, warns that the hook has no effect then. Also turns off the prepared models'
        warning about steps on gradients that were not averaged, since such steps are intended.
        """
        if (settings := settings_of(accelerator)).has_hook:
            self.notices.warn(f"The DDP communication hook {settings.name} has no effect under LocalSGD.")
        for handle in process_registry().owners(p for model in accelerator._models for p in model.parameters()):
            handle.expect_local_steps()

    def stats(self, accelerator: "Accelerator", model: nn.Module | None, reset: bool) -> dict[str, float]:
        """
        Returns the result of `Accelerator.comm_stats`: the statistics of `model`, or with `None` those of all prepared
        models together.

        Only models for which statistics are kept count. If there is none, the totals are zero, and a run with several
        processes gets a warning. With `reset`, the totals start from zero afterwards.
        """
        own = [handle for handle in process_registry().handles() if handle in self._handles and handle.is_measured]
        handles = own if model is None else process_registry().measuring(model)
        if not handles and accelerator.num_processes > 1:
            self.notices.is_main = accelerator.is_main_process
            self.notices.warn(
                "`comm_stats` has nothing to report: it measures prepared models with a hook or sharded gradients. To "
                "measure plain DDP or FSDP2, launch with `--ddp_comm_report`."
            )
        return summarize([handle.counters for handle in handles], reset)

    def release(self) -> None:
        """
        Drops the session's references to prepared models, so that they can be freed. `free_memory` calls this method.
        """
        self._kept.clear()


def prepared_optimizers(accelerator: "Accelerator") -> list[Optimizer]:
    """
    Returns the torch optimizers that the accelerator has prepared, without their `AcceleratedOptimizer` wrappers.
    """
    return [prepared.optimizer for prepared in accelerator._optimizers if hasattr(prepared, "optimizer")]
