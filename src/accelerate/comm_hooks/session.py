"""Everything that an `Accelerator` asks of the hooks. It is passed in, so that nothing here imports it."""

import os
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from .checkpoint import restore_pending
from .clock import is_supported
from .registry import REPLICAS, SHARDERS, attachments_of, parameters_of
from .settings import Settings
from .stats import summarize


if TYPE_CHECKING:
    from .attachment import Attachment


def _settings(accelerator: Any) -> Settings:
    return Settings() if accelerator.ddp_handler is None else accelerator.ddp_handler.comm_settings()


def _other_strategy(accelerator: Any) -> str | None:
    """What averages the gradients, if there are several processes and it is not DDP."""
    kind = accelerator.distributed_type.value
    if accelerator.parallelism_config and accelerator.parallelism_config.tp_enabled:
        return "tensor parallelism"
    names = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}
    return None if kind == "NO" or kind.startswith("MULTI_") else names.get(kind, kind)


def _why_alone() -> str:
    if os.environ.get("WORLD_SIZE", "") not in ("", "1"):
        return "the launcher's processes formed no group, and each trains alone. On CPUs, set ACCELERATE_USE_CPU=true."
    return "there is only one process. For more, launch with `--multi_gpu` or `--cpu`, and `--num_processes`."


class _LossScale:
    """The scaler may be assigned after `prepare`, and may outlive its `Accelerator`."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = weakref.ref(accelerator)
        self._scaler = accelerator.scaler

    def __call__(self) -> float:
        self._scaler = getattr(self._accelerator(), "scaler", self._scaler)
        # A scale that has halved its way to zero has left nothing to unscale.
        return (self._scaler is not None and self._scaler.get_scale()) or 1.0


class CommSession:
    def __init__(self) -> None:
        self._said: set[str] = set()
        # By module. Held until `free_memory`, so that a save after `model = unwrap_model(model)` has the hook's state.
        self._replicas: dict[torch.nn.Module, Any] = {}
        self._attachments: weakref.WeakSet[Attachment] = weakref.WeakSet()

    def __reduce__(self) -> tuple:
        return CommSession, ()

    def _is_new(self, accelerator: Any, message: str) -> bool:
        new = message not in self._said
        self._said.add(message)
        return new and accelerator.is_main_process

    def _warn(self, accelerator: Any, message: str) -> None:
        if self._is_new(accelerator, message):
            warnings.warn(message, stacklevel=4)

    def _say(self, accelerator: Any, message: str) -> None:
        if self._is_new(accelerator, message):
            print(message, flush=True)

    def check(self, accelerator: Any) -> None:
        """Reports settings that have no DDP to act on. Under DDP, `wrap_model` reports, on all ranks together."""
        strategy = _other_strategy(accelerator)
        if strategy is None and accelerator.num_processes > 1:
            return
        settings = _settings(accelerator)
        if strategy and settings.shard_optimizer:
            raise ValueError(
                f"`shard_optimizer` works with DDP only, and {strategy} manages gradients and optimizer state itself. "
                "Turn `shard_optimizer` off."
            )
        for notice in settings.notices:
            self._warn(accelerator, notice)
        if settings.has_hook and strategy:
            self._warn(accelerator, f"The DDP communication hook {settings.name} has no effect under {strategy}.")
        elif settings.has_hook:
            self._say(accelerator, f"DDP communication hook: {settings.name} is idle, as {_why_alone()}")
        if settings.shard_optimizer:
            self._say(accelerator, f"`shard_optimizer` is idle, as {_why_alone()}")

    def wrap_model(self, accelerator: Any, model: torch.nn.Module, **placement: Any) -> Any:
        from .replica import wrap_in_ddp

        self._replicas.pop(model, None)
        replica, settings = wrap_in_ddp(model, accelerator.ddp_handler, accelerator.device, **placement)
        for notice in (*settings.notices, *_remarks(replica, settings, accelerator.gradient_state)):
            self._warn(accelerator, notice)
        if settings.has_hook and accelerator.num_processes > 1:
            self._say(accelerator, settings.announcement() + _kernels_note(REPLICAS[replica]))
        if attachment := REPLICAS[replica]:
            attachment.loss_scale = _LossScale(accelerator)
        self._connect(accelerator, _optimizers(accelerator))
        if attachment := REPLICAS[replica]:
            self._replicas[model] = replica
            self._attachments.add(attachment)
        return replica

    def prepare_optimizer(self, accelerator: Any, optimizer: Any) -> bool:
        """Shards `optimizer` in place if that was asked for. Returns whether it is sharded."""
        self.check(accelerator)
        if _other_strategy(accelerator) is None and torch.distributed.is_available():
            from .sharding.entry import shard_if_asked

            requested = accelerator.num_processes > 1 and _settings(accelerator).shard_optimizer
            if shard_if_asked(optimizer, requested, accelerator.device) and accelerator.num_processes > 1:
                self._say(accelerator, f"The optimizer's state is sharded over {accelerator.num_processes} processes.")
            self._connect(accelerator, [optimizer])
        return optimizer in SHARDERS

    def _connect(self, accelerator: Any, affected: list[Any]) -> None:
        """Tells models what the optimizers need of them. The two may be prepared in any order."""
        for optimizer in affected:
            restore_pending(optimizer)
            if optimizer in SHARDERS:
                self._attachments.update(SHARDERS[optimizer].claim())
        for optimizer in (*_optimizers(accelerator), *affected):
            if optimizer not in SHARDERS and any(REPLICAS.values()):
                for attachment, share in attachments_of(parameters_of(optimizer)).items():
                    for parameter in share:
                        attachment.claim(parameter, None)

    def is_sharded(self, accelerator: Any) -> bool:
        return any(optimizer in SHARDERS for optimizer in _optimizers(accelerator))

    def check_local_sgd(self, accelerator: Any) -> None:
        if self.is_sharded(accelerator):
            raise ValueError("LocalSGD needs every rank to step the whole model. Do not shard the optimizer.")
        if (settings := _settings(accelerator)).has_hook:
            self._warn(accelerator, f"The DDP communication hook {settings.name} has no effect under LocalSGD.")

    @contextmanager
    def join(self, accelerator: Any, joinables: Iterable[Any], enable: bool, join_class: Any) -> Iterator[None]:
        sharders = [SHARDERS.get(optimizer) for optimizer in _optimizers(accelerator)]
        joinables = [item for item in joinables if getattr(item, "optimizer", item) not in SHARDERS]
        with ExitStack() as stack:
            for sharder in filter(None, sharders if enable else ()):
                stack.enter_context(sharder.unsharded())
            with join_class(joinables, enable=enable, throw_on_early_termination=False):
                yield

    def clip_grad_norm(self, parameters: list, max_norm: float, norm_type: float, clip_whole: Any) -> torch.Tensor:
        if any(attachment and attachment.partial.in_use for attachment in list(REPLICAS.values())):
            from .sharding.clipping import clip_grad_norm

            return clip_grad_norm(parameters, max_norm, norm_type)
        return clip_whole(parameters, max_norm, norm_type=norm_type)

    def stats(self, accelerator: Any, model: torch.nn.Module | None, reset: bool) -> dict[str, float]:
        attachments = list(self._attachments if model is None else attachments_of(model.parameters()))
        if not attachments and accelerator.num_processes > 1:
            self._warn(
                accelerator,
                "`comm_stats` has nothing to report: it measures prepared models with a built-in hook or sharded "
                "gradients. To measure plain DDP, use the hook `auto` with the option `pin=no`.",
            )
        return summarize([attachment.stats for attachment in attachments], reset)

    def release(self) -> None:
        self._replicas.clear()


def _optimizers(accelerator: Any) -> list[Any]:
    return [prepared.optimizer for prepared in accelerator._optimizers if hasattr(prepared, "optimizer")]


def _kernels_note(attachment: "Attachment | None") -> str:
    from .codecs.kernels import describe_kernels

    if attachment is None or not attachment.reducer.uses_kernels:
        return ""
    return f" The INT codecs run on {describe_kernels(attachment.device)}."


def _remarks(replica: Any, settings: Settings, gradient_state: Any) -> Iterator[str]:
    """What will not work as the user may expect, now that the model is known."""
    if not settings.has_hook:
        return
    if (
        replica.static_graph
        and gradient_state.num_steps > 1
        and not gradient_state.plugin_kwargs.get("sync_each_batch")
    ):
        yield "With `static_graph=True`, torch's DDP can accumulate gradients only if `sync_each_batch` is set."
    if settings.name.endswith("powerSGD_hook"):
        yield "torch's PowerSGD hooks can deadlock on gloo when there are several buckets. Use `power_sgd` instead."
    if attachment := REPLICAS[replica]:
        if settings.hook == "auto" and settings.all_options["pin"] is None and not is_supported(attachment.device):
            yield f"`auto` cannot time {attachment.device.type} devices. Name a hook from `accelerate comm-bench`."
        for pattern in attachment.unmatched_patterns:
            yield f"The `exclude` pattern {pattern!r} matches no trained parameter. See `model.named_parameters()`."
        if settings.hook in ("fp16", "bf16") and any(parameter.element_size() == 2 for parameter in attachment.slots):
            yield f"The {settings.name} hook saves nothing on gradients that are 16-bit already. `int8` halves them."
