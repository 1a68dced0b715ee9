"""Defines `DDPHandle`, the object that installs, measures and removes the communication hook of one DDP model."""

import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..config.custom import load_custom_hook
from ..config.settings import Settings
from ..handle import Handle, announce_route
from ..runtime.lifetime import close_with
from ..runtime.notices import Notices
from ..runtime.optimizers import listen_to_steps
from ..runtime.topology import Topology
from ..runtime.torch_internals import read_ddp_names
from .bucket_hook import BucketHook
from .bypass import BypassWatch
from .fp16_wrapper import in_fp16_range
from .observer import DDPObserver
from .parameters import averaged_parameters
from .registration import BucketCallback, has_foreign_hook, slot_of


class DDPHandle(Handle):
    """
    Installs, measures and removes the communication hook of one `DistributedDataParallel` model.

    The model is left untouched until a hook or statistics are asked for.

    Attributes:
        parameters: Maps each parameter that DDP averages to whether its gradient is sparse. A parameter that is frozen
            later stays in this mapping, because DDP goes on averaging it.
        bucket_hook: The object that DDP calls with each bucket, once `start_engine` has been called. It is `None`
            until then, and under a hook that the user wrote.
    """

    parallelism = "DDP"
    parameters: dict[Tensor, bool]

    def __init__(self, model: DistributedDataParallel, settings: Settings, notices: Notices) -> None:
        super().__init__(model, settings, notices)
        self.parameters = averaged_parameters(model)
        self.bucket_hook: BucketHook | None = None
        self._bypass: BypassWatch | None = None
        self._stop_observing: Callable[[], object] = lambda: None
        self._undo.callback(lambda: self._stop_observing())

    @classmethod
    def accepts(cls, model: nn.Module) -> bool:
        return isinstance(model, DistributedDataParallel)

    @classmethod
    def peers_of(cls, model: nn.Module) -> tuple[dist.ProcessGroup, torch.device]:
        assert isinstance(model, DistributedDataParallel)
        return model.process_group, next(iter(averaged_parameters(model) or model.parameters())).device

    @property
    def _replica(self) -> DistributedDataParallel:
        """
        The `DistributedDataParallel` model that this object manages. The model is held weakly, and must not have been
        garbage-collected.
        """
        model = self.model()
        assert isinstance(model, DistributedDataParallel)
        return model

    @property
    def runs_own_hook(self) -> bool:
        return self.settings.built_in is None or (self.model() is not None and has_foreign_hook(self._replica))

    def install_hook(self, settings: Settings) -> None:
        if not settings.acts_on_optimizer:
            for name, value in settings.compressing_options.items():
                self.notices.warn(f"`{name}={value}` is idle under DDP, unless the optimizer is sharded.")
        if not settings.has_hook:
            return
        self.settings = settings
        if settings.built_in is None:
            self._install_own_hook()
        elif self.peers.size() > 1:
            hook = self.start_engine(settings)
            route = announce_route(settings, self.topology, self.notices, hook.averager.uses_backend)
            self._announce(route, hook.averager.startup_note)
            self.notices.warn(*hook.exclusion.warnings())

    def _install_own_hook(self) -> None:
        """
        Installs the custom (not built-in) communication hook that `self.settings` name, such as a function that the
        user wrote.

        With several ranks, also starts to measure how long the backward pass waits for that hook, and announces the
        hook to the user. Warns if the hook is one of torch's PowerSGD hooks.
        """
        self.check_torch(lambda: read_ddp_names(self._replica))
        hook = load_custom_hook(self.settings)
        self._receive_buckets(in_fp16_range(hook, self.peers) if self.settings.wrapper == "fp16" else hook)
        self.measure()
        if self.peers.size() > 1:
            self._announce()
        if self.settings.name.endswith("powerSGD_hook"):
            self.notices.warn(
                "torch's PowerSGD hooks can deadlock on gloo with several buckets. Use `power_sgd` instead."
            )

    def start_engine(self, settings: Settings) -> BucketHook:
        """
        Makes DDP send its buckets through a new `BucketHook`, which runs the built-in hooks, and returns that object.

        If `settings` name no hook, the buckets still go through the `BucketHook`, uncompressed. Features such as
        sharded gradients need that. Every rank must call this method.
        """
        model = self._replica
        self.check_torch(lambda: read_ddp_names(model))
        if getattr(model, "skip_all_reduce_unused_params", False):
            raise ValueError("A communication hook needs every bucket. Turn `skip_all_reduce_unused_params` off.")
        # `slot_of` raises if the model cannot take a hook. That should happen before `BucketHook` starts a thread.
        slot_of(model)
        self._stop_observing()
        self.bucket_hook = hook = BucketHook(
            model, self.parameters, settings, self.counters, self.notices, lambda: self.loss_scale()
        )
        self.averager, self.group, self.topology, self.is_measured = hook.averager, hook.group, hook.topology, True
        self._undo.callback(close_with(model, hook.close))
        self._receive_buckets(hook)
        return hook

    def _receive_buckets(self, callback: BucketCallback) -> None:
        """
        Makes DDP call `callback` with each bucket, until this object is closed.

        If the settings name a hook, also sets up a warning for the case that an optimizer steps on gradients which
        never went through `callback`.
        """
        if self.settings.has_hook:
            self.has_hook = True
            self._bypass = callback = BypassWatch(self.settings.name, callback, self.parameters, self.notices.is_main)
            listen_to_steps(self._bypass)
            self._undo.callback(self.expect_local_steps)
        slot = slot_of(self._replica)
        slot.callback = callback
        self._undo.callback(slot.empty)

    def measure(self) -> None:
        if not self.is_measured and self.peers.size() > 1:
            self.check_torch(lambda: read_ddp_names(self._replica))
            self.topology, self.is_measured = Topology.discover(self.group, self.device), True
            observer = DDPObserver(
                self._replica, self.parameters, self.topology, self.counters, lambda: self.runs_own_hook
            )
            self._stop_observing = weakref.finalize(self._replica, observer.close)

    def expect_local_steps(self) -> None:
        if self._bypass is not None:
            self._bypass.is_silent = True
