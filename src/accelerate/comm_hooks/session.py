"""The handles of one `Accelerator`. Pickled accelerators name this module, so it must not move."""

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
from .ddp.start_up import wrap_sparingly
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
    """Reads the current loss scale. The scaler may be assigned after `prepare`, and may outlive its `Accelerator`."""

    def __init__(self, accelerator: "Accelerator") -> None:
        self._accelerator = weakref.ref(accelerator)
        self._scaler = accelerator.scaler

    def __call__(self) -> float:
        self._scaler = getattr(self._accelerator(), "scaler", self._scaler)
        # A scale that has halved its way to zero has left nothing to unscale.
        return (self._scaler is not None and self._scaler.get_scale()) or 1.0


class CommSession:
    """Attaches the chosen hook to each model that an `Accelerator` prepares, and keeps the handles."""

    def __init__(self) -> None:
        self.notices = Notices(is_main=True)
        self._handles: weakref.WeakSet[Handle] = weakref.WeakSet()
        # Until `free_memory`, so that a save after `model = unwrap_model(model)` still has the hook's state.
        self._kept: dict[nn.Module, nn.Module] = {}
        self._bare_saves = BareSaveWatch()
        self._idle_watch: IdleWatch | None = None

    def __reduce__(self) -> tuple:
        return CommSession, ()

    def watch_for_idle_settings(self, accelerator: "Accelerator") -> None:
        """
        Called when the accelerator is made, since a script may never call `prepare`, and again by each `prepare`.
        """
        if (
            self._idle_watch is None
            and accelerator.ddp_handler is not None
            and parallelism_of(accelerator) in PARALLELISMS
        ):
            self.notices.is_main = accelerator.is_main_process
            # A bad value that one rank has assigned is left for `prepare` to raise on every rank.
            with suppress(ValueError):
                settings = settings_of(accelerator)
                if settings.compresses or settings.fields or settings.bucket_cap_mb is not None:
                    self._idle_watch = IdleWatch(accelerator, self._handles, self.notices)

    def check(self, accelerator: "Accelerator") -> None:
        """Refuses or reports the settings that have nothing to act on."""
        self.notices.is_main = accelerator.is_main_process
        if accelerator.num_processes > 1:
            let_gloo_finish_at_exit()
        report_idle_settings(accelerator, self.notices)
        self.watch_for_idle_settings(accelerator)
        if self._idle_watch is not None and accelerator.num_processes == 1:
            self._idle_watch.is_over = True

    def wrap_model(self, accelerator: "Accelerator", model: nn.Module, **placement: object) -> nn.Module:
        """Wraps `model` in DDP, unless it is one, and hooks that. `placement` holds DDP's arguments about devices."""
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
            is_link_slow = settings.compresses or bool(settings.needs_ddp)
            model = replica = (
                wrap_sparingly(model, arguments) if is_link_slow else DistributedDataParallel(model, **arguments)
            )
        accumulation = accelerator.gradient_state
        uses_no_sync = accumulation.num_steps > 1 and not accumulation.plugin_kwargs.get("sync_each_batch")
        if settings.has_hook and replica.static_graph and uses_no_sync:
            self.notices.warn(
                "With `static_graph=True`, torch's DDP can accumulate gradients only if `sync_each_batch` is set."
            )
        if (handle := self._adopt(replica, settings)) is None:
            handle = DDPHandle(replica, settings, self.notices)
            # Through the handler, which a subclass may have taught a hook of its own.
            start_handle(handle, replica, lambda: handler.register_comm_hook(replica) if handler else None)
        self.track(accelerator, handle)
        for optimizer in prepared_optimizers(accelerator):
            restore_pending(optimizer)
        return model

    def attach_if_sharded(self, accelerator: "Accelerator", model: nn.Module) -> None:
        """
        Hooks a model that has come to `prepare_model` sharded already, as one from transformers'
        `from_pretrained(distributed_config=...)` does. Trainer prepares such a model in evaluation mode, and trains
        it.
        """
        model = without_compilation(model)
        if accelerator.num_processes > 1 and process_registry().handle_of(model) not in self._handles:
            if (handle_class := handle_class_for(model)) and handle_class is not DDPHandle:
                self.attach(accelerator, model, handle_class.parallelism)

    def attach(self, accelerator: "Accelerator", model: nn.Module, parallelism: str | None = None) -> None:
        """Hooks a model that is parallel in another way than by DDP. By default, that is the accelerator's way."""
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
        """The handle that `model` has already, unless `settings` name a hook to replace it."""
        if settings.compresses or (handle := process_registry().handle_of(model)) is None:
            return None
        handle.settings, handle.notices = replace(handle.settings, fields=settings.fields), self.notices
        self.notices.warn(*settings.notices)
        tell_features(handle)
        return handle

    def track(self, accelerator: "Accelerator", handle: Handle) -> None:
        """Counts `handle` as this accelerator's."""
        self._handles.add(handle)
        if handle.has_state:
            handle.loss_scale = _LossScale(accelerator)
            listen_to_steps(self._bare_saves)
        if handle.averager is not None and (model := handle.model()) is not None:
            self._kept[model.get_submodule("module")] = model

    def add_optimizer(self, accelerator: "Accelerator", optimizer: Optimizer) -> None:
        """Lets the optimizer's state dict carry the state of its models' hooks."""
        self.check(accelerator)
        if parallelism_of(accelerator) == "DDP":
            process_registry().optimizers.add(optimizer)
            restore_pending(optimizer)

    def expect_local_steps(self, accelerator: "Accelerator") -> None:
        """Says that LocalSGD defeats the hook."""
        if (settings := settings_of(accelerator)).has_hook:
            self.notices.warn(f"The DDP communication hook {settings.name} has no effect under LocalSGD.")
        for handle in process_registry().owners(p for model in accelerator._models for p in model.parameters()):
            handle.expect_local_steps()

    def stats(self, accelerator: "Accelerator", model: nn.Module | None, reset: bool) -> dict[str, float]:
        """The figures of `Accelerator.comm_stats`."""
        own = [handle for handle in process_registry().handles() if handle in self._handles and handle.is_measured]
        handles = own if model is None else process_registry().measuring(model)
        if not handles and accelerator.num_processes > 1:
            self.notices.is_main = accelerator.is_main_process
            self.notices.warn(
                "`comm_stats` has nothing to report: it measures prepared models with a hook or sharded gradients. To "
                "measure plain DDP or FSDP2, launch with `--ddp_comm_report`."
            )
        return summarize([handle.meter for handle in handles], reset)

    def release(self) -> None:
        """Lets go of the prepared models, for `free_memory`."""
        self._kept.clear()


def prepared_optimizers(accelerator: "Accelerator") -> list[Optimizer]:
    """The torch optimizers inside those that the accelerator has prepared."""
    return [prepared.optimizer for prepared in accelerator._optimizers if hasattr(prepared, "optimizer")]
