"""Everything that an `Accelerator` asks of the hooks. It is passed in, so that nothing here imports it."""

import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .checkpoint.folder import GatheredState, load_own_file
from .checkpoint.omissions import BareSaveWatch
from .checkpoint.optimizers import restore_pending
from .config.handler import Handler
from .config.settings import Settings
from .runtime.lifetime import let_gloo_finish_at_exit
from .stats import summarize
from .strategies import deepspeed
from .strategies.base import Strategy
from .strategies.optimizers import parameters_of
from .strategies.registry import process_registry


if TYPE_CHECKING:
    from .report.printer import ReportPrinter
    from .runtime.topology import Topology


class _Named(Protocol):
    value: str


class _Parallelism(Protocol):
    tp_enabled: bool
    cp_enabled: bool


class _DeepSpeed(Protocol):
    deepspeed_config: dict


class _GradientState(Protocol):
    num_steps: int
    plugin_kwargs: dict


class _Project(Protocol):
    save_on_each_node: bool


class AcceleratorView(Protocol):
    """What a session reads of its `Accelerator`."""

    ddp_handler: Handler | None
    distributed_type: _Named
    parallelism_config: _Parallelism | None
    is_fsdp2: bool
    deepspeed_plugin: _DeepSpeed
    gradient_state: _GradientState
    scaler: torch.amp.GradScaler | None
    device: torch.device
    num_processes: int
    is_main_process: bool
    is_local_main_process: bool
    project_configuration: _Project
    _models: list[torch.nn.Module]
    _optimizers: list[Optimizer]


def _settings(accelerator: AcceleratorView) -> Settings:
    return Settings() if accelerator.ddp_handler is None else accelerator.ddp_handler.comm_settings()


def _other_parallelism(accelerator: AcceleratorView) -> str | None:
    """What averages the gradients, if there are several processes and it is not DDP."""
    kind = accelerator.distributed_type.value
    if accelerator.parallelism_config and accelerator.parallelism_config.tp_enabled:
        return "tensor parallelism"
    names = {
        "DEEPSPEED": "DeepSpeed",
        "MEGATRON_LM": "Megatron-LM",
        "FSDP": "FSDP2" if accelerator.is_fsdp2 else "FSDP1",
    }
    return None if kind == "NO" or kind.startswith("MULTI_") else names.get(kind, kind)


def _why_alone() -> str:
    if os.environ.get("WORLD_SIZE", "") not in ("", "1"):
        return "the launcher's processes formed no group, and each trains alone. On CPUs, set ACCELERATE_USE_CPU=true."
    return "there is only one process. For more, launch with `--multi_gpu` or `--cpu`, and `--num_processes`."


class _LossScale:
    """Reads the current loss scale. The scaler may be assigned after `prepare`, and may outlive its `Accelerator`."""

    def __init__(self, accelerator: AcceleratorView) -> None:
        self._accelerator = weakref.ref(accelerator)
        self._scaler = accelerator.scaler

    def __call__(self) -> float:
        self._scaler = getattr(self._accelerator(), "scaler", self._scaler)
        # A scale that has halved its way to zero has left nothing to unscale.
        return (self._scaler is not None and self._scaler.get_scale()) or 1.0


class CommSession:
    """Installs hooks and shards optimizers for one `Accelerator`, connects the two, and reports their statistics."""

    def __init__(self) -> None:
        self._registry = process_registry()
        self._said: set[str] = set()
        # By module. Held until `free_memory`, so that a save after `model = unwrap_model(model)` has the hook's state.
        self._replicas: dict[torch.nn.Module, DistributedDataParallel] = {}
        self._strategies: weakref.WeakSet[Strategy] = weakref.WeakSet()
        self._report: ReportPrinter | None = None
        self._bare_saves = BareSaveWatch()

    def __reduce__(self) -> tuple:
        return CommSession, ()

    def _is_new(self, accelerator: AcceleratorView, message: str) -> bool:
        """Whether this rank should print `message`: once, and only if it is the main one."""
        new = message not in self._said
        self._said.add(message)
        return new and accelerator.is_main_process

    def _warn(self, accelerator: AcceleratorView, message: str) -> None:
        if self._is_new(accelerator, message):
            warnings.warn(message, stacklevel=4)

    def _say(self, accelerator: AcceleratorView, message: str) -> None:
        if self._is_new(accelerator, message):
            print(message, flush=True)

    def check(self, accelerator: AcceleratorView) -> None:
        """Reports settings that have nothing to act on. Under DDP and FSDP2 the ranks do so together, by model."""
        if accelerator.num_processes > 1:
            let_gloo_finish_at_exit()
        other = _other_parallelism(accelerator)
        if other is None and accelerator.num_processes > 1:
            return
        settings = _settings(accelerator)
        if other and settings.shard_optimizer:
            raise ValueError(
                f"`shard_optimizer` works with DDP only, and {other} manages gradients and optimizer state itself. "
                "Turn `shard_optimizer` off."
            )
        if accelerator.is_fsdp2:
            return
        for notice in settings.notices:
            self._warn(accelerator, notice)
        if accelerator.distributed_type.value == "DEEPSPEED":
            self._hook_deepspeed(accelerator, settings)
        elif settings.compresses and other:
            remedy = " It works with `fsdp_version: 2`." * (other == "FSDP1")
            self._warn(
                accelerator, f"The DDP communication hook {settings.describe()} has no effect under {other}.{remedy}"
            )
        elif settings.compresses:
            self._say(accelerator, f"DDP communication hook: {settings.name} is idle, as {_why_alone()}")
        if settings.shard_optimizer:
            self._say(accelerator, f"`shard_optimizer` is idle, as {_why_alone()}")
        if settings.comm_report and other:
            self._warn(accelerator, f"`ddp_comm_report` has no effect under {other}. It measures DDP and FSDP2.")
        elif settings.comm_report:
            self._say(accelerator, f"`ddp_comm_report` is idle, as {_why_alone()}")

    def _hook_deepspeed(self, accelerator: AcceleratorView, settings: Settings) -> None:
        if settings.compresses:
            config = accelerator.deepspeed_plugin.deepspeed_config
            if follows_hook := deepspeed.configure(config, settings):
                self._say(accelerator, deepspeed.announcement(settings))
            for notice in deepspeed.caveats(config, settings, follows_hook):
                self._warn(accelerator, notice)

    def wrap_model(
        self, accelerator: AcceleratorView, model: torch.nn.Module, **placement: object
    ) -> DistributedDataParallel:
        """Wraps `model` in DDP with the chosen hook. `placement` holds DDP's arguments about devices."""
        from .strategies.ddp.wrap import caveats, wrap_in_ddp

        models, accumulation = self._registry.models, accelerator.gradient_state
        self._replicas.pop(model, None)
        replica, settings = wrap_in_ddp(model, accelerator.ddp_handler, accelerator.device, models, placement)
        strategy = models.strategies.get(replica)
        uses_no_sync = accumulation.num_steps > 1 and not accumulation.plugin_kwargs.get("sync_each_batch")
        for notice in (*settings.notices, *caveats(replica, settings, strategy, uses_no_sync)):
            self._warn(accelerator, notice)
        if settings.has_hook and accelerator.num_processes > 1:
            line = settings.announcement()
            if strategy:
                line += f" {self._route(accelerator, settings, strategy.topology)} {strategy.reducer.remark}"
            self._say(accelerator, line.rstrip())
        if strategy:
            strategy.loss_scale = _LossScale(accelerator)
            if strategy.has_state:
                models.step_listeners.add(self._bare_saves)
        for measured in self._registry.strategies_of(replica):
            self._measure(accelerator, measured)
        self._connect(accelerator, _optimizers(accelerator))
        # A sharded optimizer may have installed one.
        if replica in models.strategies:
            self._replicas[model] = replica
        return replica

    def _measure(self, accelerator: AcceleratorView, strategy: Strategy) -> None:
        """Has `comm_stats` count the strategy, and the report if that is on."""
        self._strategies.add(strategy)
        if self._report is None and strategy.settings.comm_report:
            from .report.printer import ReportPrinter

            self._report = ReportPrinter(strategy, accelerator.is_main_process)
            self._registry.models.step_listeners.add(self._report.recorder)
        elif self._report is not None:
            self._report.watch(strategy)

    def end_training(self) -> None:
        """Prints the last report, which would otherwise wait for the exit."""
        if self._report is not None:
            self._report.finish()

    def hook_fsdp2(self, accelerator: AcceleratorView, model: torch.nn.Module) -> None:
        """Puts the chosen hook on a model that FSDP2 has sharded."""
        from .strategies.fsdp2.install import install_hook

        strategy, notices = install_hook(model, accelerator.ddp_handler, accelerator.device)
        for notice in notices:
            self._warn(accelerator, notice)
        if strategy is None:
            return
        self._registry.fsdp2_strategies.update(dict.fromkeys(model.modules(), strategy))
        self._measure(accelerator, strategy)
        settings, parallelism = strategy.settings, accelerator.parallelism_config
        if not settings.compresses:
            return
        if parallelism and parallelism.cp_enabled:
            self._warn(accelerator, "The traffic of context parallelism stays exact. The hook acts only on FSDP2's.")
        what = " and ".join(["gradients"] * settings.has_hook + ["weights"] * settings.compresses_weights)
        route = self._route(accelerator, settings, strategy.topology)
        self._say(
            accelerator, f"{settings.announcement()} It acts on FSDP2's {what}. {route} {strategy.remark}".rstrip()
        )

    def prepare_optimizer(self, accelerator: AcceleratorView, optimizer: Optimizer) -> bool:
        """Shards `optimizer` in place if that was asked for. Returns whether it is sharded."""
        self.check(accelerator)
        if _other_parallelism(accelerator) is None and torch.distributed.is_available():
            self._registry.optimizers.add(optimizer)
            if optimizer not in self._registry.shardings:
                self._shard_if_asked(accelerator, optimizer)
            self._connect(accelerator, [optimizer])
        return optimizer in self._registry.shardings

    def _shard_if_asked(self, accelerator: AcceleratorView, optimizer: Optimizer) -> None:
        from .strategies.zero.entry import shard_if_asked

        settings = _settings(accelerator) if accelerator.num_processes > 1 else Settings()
        group = getattr(accelerator.ddp_handler, "process_group", None)
        if sharding := shard_if_asked(optimizer, settings, accelerator.device, self._registry.models, group):
            self._registry.shardings[optimizer] = sharding
            if accelerator.num_processes > 1:
                line = f"The optimizer's state is sharded over {sharding.size} processes."
                self._say(accelerator, f"{line} {self._route(accelerator, settings, sharding.topology)}")

    def _route(self, accelerator: AcceleratorView, settings: Settings, topology: "Topology") -> str:
        """A sentence on the machines that were found. Warns if `within_node` has nothing to act on."""
        from .collectives.selection import describe_route

        if settings.rounds_within_node and not topology.has_two_levels:
            reason = f"it needs several machines of equal size, with several ranks each, and found {topology}"
            self._warn(accelerator, f"`within_node={settings.within_node}` has no effect: {reason}.")
        return describe_route(topology, settings.within_node)

    def _connect(self, accelerator: AcceleratorView, affected: list[Optimizer]) -> None:
        """Tells models what the optimizers need of them. The two may be prepared in any order."""
        models, shardings = self._registry.models, self._registry.shardings
        for optimizer in affected:
            restore_pending(optimizer, self._registry)
            if optimizer in shardings:
                for connected in shardings[optimizer].connect():
                    self._measure(accelerator, connected)
        for optimizer in (*_optimizers(accelerator), *affected):
            if optimizer not in shardings and models.strategies:
                for strategy, share in models.strategies_of(parameters_of(optimizer)).items():
                    for parameter in share:
                        strategy.request_shards(parameter, None)

    def is_sharded(self, accelerator: AcceleratorView) -> bool:
        """Whether any prepared optimizer is sharded."""
        return any(optimizer in self._registry.shardings for optimizer in _optimizers(accelerator))

    def check_local_sgd(self, accelerator: AcceleratorView) -> None:
        """Refuses or warns of the settings that LocalSGD defeats."""
        if self.is_sharded(accelerator):
            raise ValueError("LocalSGD needs every rank to step the whole model. Do not shard the optimizer.")
        if (settings := _settings(accelerator)).has_hook:
            self._warn(accelerator, f"The DDP communication hook {settings.name} has no effect under LocalSGD.")
        for model in accelerator._models:
            for replica in self._registry.models.models_of(model.parameters()):
                if watch := self._registry.models.bypass_watches.get(replica):
                    watch.is_silent = True

    def gather_state(self, accelerator: AcceleratorView) -> GatheredState:
        """Collects what `save_state` needs from other ranks, before it writes or deletes anything."""
        on_each_node = accelerator.project_configuration.save_on_each_node
        writes = accelerator.is_local_main_process if on_each_node else accelerator.is_main_process
        return GatheredState(accelerator._models, accelerator._optimizers, self._registry, writes, on_each_node)

    def load_state(self, accelerator: AcceleratorView, folder: str) -> None:
        """Loads the hook state in `folder` that no optimizer has carried."""
        load_own_file(folder, accelerator._models, accelerator._optimizers, self._registry)

    @contextmanager
    def join(
        self, accelerator: AcceleratorView, joinables: Iterable[object], enable: bool, join_class: type
    ) -> Iterator[None]:
        """Enters torch's `Join`. Meanwhile every rank holds the whole state of each sharded optimizer."""
        shardings = self._registry.shardings
        joinables = [item for item in joinables if getattr(item, "optimizer", item) not in shardings]
        with ExitStack() as stack:
            for optimizer in _optimizers(accelerator) if enable else ():
                if optimizer in shardings:
                    stack.enter_context(shardings[optimizer].joining())
            with join_class(joinables, enable=enable, throw_on_early_termination=False):
                yield

    def clip_grad_norm(
        self, parameters: list[Tensor], max_norm: float, norm_type: float, clip_whole: Callable
    ) -> Tensor:
        """Clips by the true norm. `clip_whole` is torch's function, which is right only if no gradient is sharded."""
        models = self._registry.models
        if any(strategy.partial.in_use for strategy in list(models.strategies.values())):
            from .strategies.zero.clipping import clip_grad_norm

            return clip_grad_norm(parameters, max_norm, norm_type, models)
        return clip_whole(parameters, max_norm, norm_type=norm_type)

    def stats(self, accelerator: AcceleratorView, model: torch.nn.Module | None, reset: bool) -> dict[str, float]:
        """The figures of `Accelerator.comm_stats`."""
        # One that has been replaced may not have been collected yet.
        own = [strategy for strategy in self._registry.strategies() if strategy in self._strategies]
        strategies = own if model is None else self._registry.strategies_of(model)
        if not strategies and accelerator.num_processes > 1:
            self._warn(
                accelerator,
                "`comm_stats` has nothing to report: it measures prepared models with a hook or sharded gradients. To "
                "measure plain DDP or FSDP2, launch with `--ddp_comm_report`.",
            )
        return summarize([strategy.stats for strategy in strategies], reset)

    def release(self) -> None:
        """Lets go of the prepared models, for `free_memory`."""
        self._replicas.clear()


def _optimizers(accelerator: AcceleratorView) -> list[Optimizer]:
    """The torch optimizers inside those that the accelerator has prepared."""
    return [prepared.optimizer for prepared in accelerator._optimizers if hasattr(prepared, "optimizer")]
