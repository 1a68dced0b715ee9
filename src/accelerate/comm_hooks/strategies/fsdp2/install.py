"""Puts the chosen hook on the units of an FSDP2 model, and says what of it stays exact."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import nn

from ...config.handler import Handler
from ...config.settings import Settings
from ...runtime.fsdp_internals import (
    Comm,
    Unit,
    after_each_backward,
    fsdp_modules,
    is_default,
    takes_custom_collectives,
    units_of,
)
from ...runtime.torch_internals import default_group
from ..agreement import require_agreement
from ..caveats import hook_caveats
from ..exclusion import Exclusion
from .comms import AllGather, ReduceScatter, Replacement
from .layout import Mark, Marks
from .strategy import FSDP2Strategy


def install_hook(
    model: nn.Module, handler: Handler | None, device: torch.device
) -> tuple[FSDP2Strategy | None, list[str]]:
    """Returns the strategy, if there is anything to compress or report, and the warnings. Every rank must call it."""
    units = units_of(model)
    peers = _peers(units)
    settings = _agreed_settings(handler, peers, device)
    if settings.compresses and (reason := _why_refused(settings) or _why_idle(units)):
        notice = f"The DDP communication hook {settings.describe()} has no effect under FSDP2: {reason}."
        settings = Settings(comm_report=settings.comm_report, source=settings.source, notices=(notice,))
    if not (settings.compresses or settings.comm_report):
        return None, [*settings.notices]
    if reason := _why_idle(units):
        return None, [*settings.notices, f"`ddp_comm_report` has no effect under FSDP2: {reason}."]
    hooked = [unit for unit in units if not _why_exact(unit)]
    groups = [unit.shard_group for unit in hooked if unit.shard_group is not None]
    strategy = FSDP2Strategy(settings, max(groups, key=lambda group: group.size()), hooked[0].device)
    strategy.peers = peers
    exclusion = Exclusion(settings.all_options["exclude"])
    marks = _marks(model, hooked, exclusion)
    for unit in hooked:
        _replace_comms(strategy, unit, marks)
    for module in fsdp_modules(model):
        after_each_backward(module, strategy.finish_exchange)
    types = {unit.gradient_dtype or p.dtype for unit in hooked for p in unit.parameters if p.requires_grad}
    caveats = (*hook_caveats(settings, strategy.device, types), *_caveats(settings, units)) * settings.compresses
    return strategy, [*settings.notices, *exclusion.warnings(), *caveats]


def _replace_comms(strategy: FSDP2Strategy, unit: Unit, marks: Marks) -> None:
    native_reduce_scatter, native_all_gather = _native_comms(unit)
    reduce_scatter = ReduceScatter(strategy, unit, marks, native_reduce_scatter)
    # The script's own hook stays, and one of ours from an earlier `prepare` goes.
    is_free = unit.all_reduce_hook is None or getattr(unit.all_reduce_hook, "__self__", None) is unit.comms[0]
    if unit.replicate_group is not None and is_free:
        unit.module.set_all_reduce_hook(reduce_scatter.after_all_reduce)
    unit.module.set_custom_reduce_scatter(reduce_scatter)  # type: ignore[arg-type]
    unit.module.set_custom_all_gather(AllGather(strategy, unit, marks, native_all_gather))  # type: ignore[arg-type]


def _peers(units: Sequence[Unit]) -> dist.ProcessGroup:
    group = default_group()
    # Ranks outside the model's mesh may be preparing something else.
    if units and (widest := max(units, key=lambda unit: unit.mesh_size)).mesh_size < group.size():
        return widest.shard_group or widest.replicate_group or group
    return group


def _agreed_settings(handler: Handler | None, group: dist.ProcessGroup, device: torch.device) -> Settings:
    outcome: Settings | Exception
    try:
        outcome = Settings() if handler is None else handler.comm_settings()
    except Exception as error:
        outcome = error
    return require_agreement(outcome, group, device)


def _native_comms(unit: Unit) -> list[Comm]:
    """A model may be prepared twice, as Trainer does when it evaluates before it trains."""
    return [comm.native if isinstance(comm, Replacement) else comm for comm in unit.comms]


def _why_refused(settings: Settings) -> str | None:
    if settings.built_in is None:
        return "a hook of your own takes DDP's buckets, and FSDP2 has none. Use `int8` or `int4`"
    if not settings.built_in.works_under_fsdp2:
        return "PowerSGD needs the whole average on every rank. Use `int8` or `int4`"
    return None


def _why_idle(units: Sequence[Unit]) -> str | None:
    if not takes_custom_collectives():
        return f"it needs torch 2.9 or later, and this is {torch.__version__}"
    reasons = [_why_exact(unit) for unit in units] or ["the model has no sharded parameter"]
    return reasons[0] if all(reasons) else None


def _why_exact(unit: Unit) -> str | None:
    if unit.shard_group is None or unit.shard_group.size() == 1:
        return "the parameters are sharded over one rank only"
    if not unit.is_alone:
        return "torch takes no hook for a module whose parameters are on several meshes"
    if not all(map(is_default, _native_comms(unit))):
        return "the script has set collectives of its own"
    return None


def _marks(model: nn.Module, units: Sequence[Unit], exclusion: Exclusion) -> Marks:
    prefixes: dict[nn.Module, list[str]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        prefixes.setdefault(module, []).append(f"{prefix}." if prefix else "")
    marks = {}
    for key, parameter in enumerate(parameter for unit in units for parameter in unit.parameters):
        names = [prefix + name for module, name in parameter.places for prefix in prefixes.get(module, ())]
        marks[parameter] = Mark(key, exclusion.covers(names))
    return marks


def _caveats(settings: Settings, units: Sequence[Unit]) -> Iterator[str]:
    for unit in units:
        name = type(unit.module).__name__.removeprefix("FSDP")
        if reason := _why_exact(unit):
            yield f"The traffic of {name} stays exact: {reason}."
        elif settings.compresses_weights and any(parameter.gathers_itself for parameter in unit.parameters):
            yield f"`weights=int8` has no effect on {name}, whose weights choose themselves how they are gathered."
        if unit.replicate_group is not None and unit.replicate_group.size() > 1:
            yield (
                "Under HSDP the all-reduce between replicas stays exact, since torch takes no hook for it. If that is "
                "your slow link, shard over all ranks instead: the hook then sends one copy between machines."
            )
    if any(parameter.is_tensor_parallel for unit in units for parameter in unit.parameters):
        yield "The traffic of tensor parallelism stays exact. The hook acts only on FSDP2's."
    if settings.bucket_cap_mb is not None:
        yield "`bucket_cap_mb` has no effect under FSDP2, which sends one unit at a time."
