"""Installs compressed collectives on an FSDP2 model, and tells the user which traffic stays uncompressed."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from ...averaging.codec_policy import CodecPolicy
from ...averaging.exclusion import Exclusion
from ...config.settings import Settings
from ...handle import Handle, announce_route
from ...runtime.clock import has_streams
from ...runtime.notices import Notices
from ...runtime.torch_internals import default_group
from .comms import AllGather, AllReduce, ReduceScatter, Replacement
from .compression import Compression
from .fsdp_internals import (
    ParameterGroup,
    ShardedParameter,
    after_each_backward,
    forget_after_each_backward,
    fsdp_modules,
    is_default,
    parameter_groups_of,
    read_fsdp_names,
    takes_custom_collectives,
)
from .layout import TensorInfo, TensorInfos
from .mesh import Mesh
from .rounding import WeightRounding


_OLD_TORCH = f"compressing between replicas needs torch 2.16 or later, and this is {torch.__version__}"


class FSDP2Handle(Handle):
    """
    This package's record of one model that `fully_shard` has sharded. It can make the model compress its communication
    as `comm_hook` says, count the model's traffic, and undo both.

    Compressing and counting both work by replacing FSDP2's collectives. If neither is asked for, the model is left
    alone.
    """

    parallelism = "FSDP2"
    traffic = ("gradients", "weights")
    # Whether the option `weights` would send less over the slow link. It is set when the collectives are replaced.
    can_round_weights = False

    def __init__(self, model: nn.Module, settings: Settings, notices: Notices) -> None:
        super().__init__(model, settings, notices)
        self.parameters = dict.fromkeys(model.parameters())
        self.overlaps_waits = has_streams(self.device)

    @classmethod
    def accepts(cls, model: nn.Module) -> bool:
        return any(True for _ in fsdp_modules(model))

    @classmethod
    def peers_of(cls, model: nn.Module) -> tuple[dist.ProcessGroup, torch.device]:
        meshes = [parameter.device_mesh for parameter in model.parameters() if isinstance(parameter, DTensor)]
        group = default_group()
        if not meshes:
            return group, torch.accelerator.current_accelerator() or torch.device("cpu")
        mesh = max(meshes, key=lambda mesh: mesh.size())
        # Ranks outside the model's mesh may be preparing something else, so they must not be waited for.
        if mesh.size() < group.size():
            group = max(mesh.get_all_groups(), key=lambda group: group.size())
        if mesh.device_type == "cpu":
            return group, torch.device("cpu")
        return group, torch.device(mesh.device_type, torch.get_device_module(mesh.device_type).current_device())

    @property
    def _root(self) -> nn.Module:
        model = self.model()
        assert model is not None
        return model

    def install_hook(self, settings: Settings) -> None:
        """
        Replaces FSDP2's collectives on the model with compressed ones, as `settings` ask. It does nothing if
        `settings` ask for no compression. Every rank must call it.

        If the chosen communication hook cannot work under FSDP2, or none of the collectives can be replaced, this
        warns and leaves the model as it is. Otherwise it warns of each part of the traffic that stays uncompressed. It
        raises for `weights=int4`, which FSDP2 does not support.
        """
        if not settings.compresses:
            return
        if (weights := settings.option("weights")) not in ("exact", "int8"):
            raise ValueError(f"`weights={weights}` is for a sharded optimizer's updates. Under FSDP2, use `int8`.")
        if reason := _why_refused(settings) or self._why_nothing_is_replaceable():
            self.notices.warn(f"The DDP communication hook {settings.describe()} has no effect under FSDP2: {reason}.")
            self.settings = settings.without_hook()
            return
        self.settings, groups = settings, parameter_groups_of(self._root)
        compression = self._replace_collectives(groups)
        if what := _describe_compressed_traffic(
            settings, compression, [group for group in groups if not _why_left_exact(group)]
        ):
            self.has_hook, route = True, announce_route(settings, self.topology, self.notices)
            self._announce(f"It acts on FSDP2's {what}.", route, compression.startup_note)
        self.notices.warn(*_caveats(settings, groups))
        if settings.compressing_options and not self.can_round_weights:
            self.notices.warn(
                "`weights=int8` has no effect, as no weights are gathered between machines. If a machine is slow "
                "inside too, set `within_node=int8`."
            )

    def measure(self) -> None:
        """
        Replaces FSDP2's collectives on the model with ones that count their traffic, unless they have been replaced
        already. If none can be replaced, it only warns. Every rank must call it.
        """
        if self.is_measured:
            return
        if reason := self._why_nothing_is_replaceable():
            self.notices.warn(
                f"Measuring the traffic, as `ddp_comm_report` does, has no effect under FSDP2: {reason}."
            )
        else:
            self._replace_collectives(parameter_groups_of(self._root))

    def _why_nothing_is_replaceable(self) -> str | None:
        """
        Returns a clause for a warning that says why none of FSDP2's collectives on the model can be replaced, or
        `None` if some can.

        Every rank must call it, because the ranks check together that their torch has the private names that are
        needed, and raise if not.
        """
        if not takes_custom_collectives():
            return f"it needs torch 2.9 or later, and this is {torch.__version__}"
        self.check_torch(lambda: read_fsdp_names(self._root))
        reasons = list(map(_why_left_exact, parameter_groups_of(self._root))) or ["the model has no sharded parameter"]
        return reasons[0] if all(reasons) else None

    def _replace_collectives(self, groups: Sequence[ParameterGroup]) -> Compression:
        """
        Installs this package's collectives on each of `groups` (the parameters of one `fully_shard` call) that can
        take them. Returns the `Compression` that the collectives share, which chooses their number formats and keeps
        their statistics.

        Every rank must call it. FSDP2's own collectives are restored when this object is removed from the model.
        """
        hooked = [group for group in groups if not _why_left_exact(group)]
        dimensions = max((_dimensions(group) for group in hooked), key=lambda each: (len(each), each[0].size()))
        mesh, self.group = Mesh(dimensions, self.device, self.counters.count_bytes), dimensions[0]
        exclusion, names = Exclusion(self.settings.option("exclude")), _names(self._root, hooked)
        infos = {each: TensorInfo(key, exclusion.covers(names[each])) for key, each in enumerate(names)}
        policy = CodecPolicy({key: own[0] for key, own in enumerate(names.values())}, self.notices)
        compression = Compression(self.settings, mesh, self.device, self.counters, policy)
        self.topology, self.is_measured = mesh.topology, True
        self.can_round_weights = any(map(compression.may_round, hooked))
        if not any(compression.may_round(group, between) for group in hooked for between in (False, True)):
            self.no_compression_reason = _OLD_TORCH
        for group in {tuple(_dimensions(group)): group for group in hooked}.values():
            compression.connect(group)
        self.notices.warn(*exclusion.warnings())
        for group in hooked:
            _replace(compression, group, infos)
        for module in fsdp_modules(self._root):
            after_each_backward(module, compression.finish_sync)
            if compression.weight_codec is not None:
                self._watch_forward(cast(nn.Module, module), compression.rounding)
        self._undo.callback(self._restore_collectives)
        return compression

    def _watch_forward(self, module: nn.Module, rounding: WeightRounding) -> None:
        """
        Registers a forward pre-hook on `module` that runs before FSDP2 gathers the weights. Through that hook,
        `rounding` learns whether the pass is for training, and so whether the weights may be gathered in 8 bits.
        """
        # This object must not keep the model alive. torch's `RemovableHandle` refers to the hooks only weakly.
        self._undo.callback(module.register_forward_pre_hook(rounding.before_forward, prepend=True).remove)

    def _restore_collectives(self) -> None:
        if (model := self.model()) is not None:
            for group in parameter_groups_of(model):
                _restore(group)
            for module in fsdp_modules(model):
                forget_after_each_backward(module)

    def _gradient_types(self) -> set[torch.dtype]:
        """
        Returns the dtypes in which gradients reach the FSDP2 collectives that this package can replace. The gradients
        of one `fully_shard` call are all sent in the widest of their dtypes.
        """
        hooked = [group for group in parameter_groups_of(self._root) if not _why_left_exact(group)]
        by_group = [[each.gradient_dtype for each in group.parameters if each.requires_grad] for group in hooked]
        return {reduce(torch.promote_types, types) for types in by_group if types}


def _dimensions(group: ParameterGroup) -> list[dist.ProcessGroup]:
    """
    Returns the process group that the FSDP2 parameters of `group` are sharded over, and then that of their HSDP
    replicas. Either is left out if it is missing or has only one rank.
    """
    return [each for each in (group.shard_group, group.replicate_group) if each is not None]


def _describe_compressed_traffic(
    settings: Settings, compression: Compression, groups: Sequence[ParameterGroup]
) -> str:
    """
    Returns words for the start-up message that say which FSDP2 traffic of `groups` is compressed, such as "gradients
    and weights" or "gradients between replicas". Returns "" if none is.
    """
    shards, replicas = (any(compression.may_round(group, between) for group in groups) for between in (False, True))
    where = {(True, True): " within and between replicas", (False, True): " between replicas"}.get((shards, replicas))
    parts = []
    if settings.has_hook and (shards or replicas):
        parts.append(f"gradients{where or ''}")
    if shards and settings.compressing_options:
        parts.append("weights")
    return " and ".join(parts)


def _replace(compression: Compression, group: ParameterGroup, infos: TensorInfos) -> None:
    """
    Puts this package's collectives in place of FSDP2's own for `group`, the parameters of one `fully_shard` call.

    Args:
        compression: The number formats and statistics that all of the model's collectives share.
        infos: For each parameter, the number that seeds its stochastic rounding, and whether it is sent uncompressed.
    """
    # The group may already have replacements, if its submodule was given a handle of its own.
    _restore(group)
    kinds = ReduceScatter, AllGather, AllReduce
    comms: list = [kind(compression, group, infos, native) for kind, native in zip(kinds, group.comms)]
    # An all-reduce that cannot be replaced is timed by a hook, unless the script has set a hook of its own.
    if group.replicate_group is not None and not group.takes_all_reduce and group.all_reduce_hook is None:
        group.module.set_all_reduce_hook(comms[0].after_all_reduce)
    group.set_comms(*comms)


def _restore(group: ParameterGroup) -> None:
    """
    Gives `group`, the parameters of one `fully_shard` call, FSDP2's own collectives back, if this package has replaced
    them. The hook with which this package times HSDP's all-reduce is removed too.
    """
    if isinstance(getattr(group.all_reduce_hook, "__self__", None), Replacement):
        group.remove_all_reduce_hook()
    if any(isinstance(comm, Replacement) for comm in group.comms):
        group.set_comms(*_native_comms(group))


def _native_comms(group: ParameterGroup) -> list:
    """
    Returns the collectives that the FSDP2 parameters of `group` would use without this package's replacements: the
    reduce-scatter, the all-gather and, if it can be replaced, HSDP's all-reduce.
    """
    return [comm.native if isinstance(comm, Replacement) else comm for comm in group.comms]


def _why_refused(settings: Settings) -> str | None:
    """
    Returns a clause for a warning that says why the communication hook that `settings` name cannot work under FSDP2,
    or `None` if it can. PowerSGD and hooks that the user wrote cannot.
    """
    if settings.built_in is None:
        return "a hook of your own takes DDP's buckets, and FSDP2 has none. Use `int8` or `int4`"
    if not settings.built_in.supports_reduce_scatter:
        return "PowerSGD needs the whole average on every rank. Use `int8` or `int4`"
    return None


def _why_left_exact(group: ParameterGroup) -> str | None:
    """
    Returns a clause for a warning that says why FSDP2's collectives for `group` (the parameters of one `fully_shard`
    call) cannot be replaced with compressed ones, or `None` if they can be.
    """
    if group.shard_group is None and not group.takes_all_reduce:
        return "the parameters are sharded over one rank only" if group.replicate_group is None else _OLD_TORCH
    if not group.is_only_group_of_module:
        return "torch takes no hook for a module whose parameters are on several meshes"
    if not all(map(is_default, _native_comms(group))):
        return "the script has set collectives of its own"
    return None


def _names(model: nn.Module, groups: Sequence[ParameterGroup]) -> dict[ShardedParameter, list[str]]:
    """
    Returns the full names in `model`, such as "layers.0.weight", of each parameter of the FSDP2 `groups`. A tied
    parameter has several.
    """
    prefixes: dict[nn.Module, list[str]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        prefixes.setdefault(module, []).append(f"{prefix}." if prefix else "")
    return {
        parameter: [prefix + name for module, name in parameter.places for prefix in prefixes.get(module, [""])]
        for group in groups
        for parameter in group.parameters
    }


def _caveats(settings: Settings, groups: Sequence[ParameterGroup]) -> Iterator[str]:
    """
    Yields the text of a warning for each part of an FSDP2 model's traffic that cannot be compressed, and for
    `bucket_cap_mb` if that is set, since it has no effect. Each of `groups` is the parameters of one `fully_shard`
    call.
    """
    for group in groups:
        name = type(group.module).__name__.removeprefix("FSDP")
        if reason := _why_left_exact(group):
            yield f"The traffic of {name} stays exact: {reason}."
        elif settings.compressing_options and any(parameter.gathers_itself for parameter in group.parameters):
            yield f"`weights=int8` has no effect on {name}, whose weights choose themselves how they are gathered."
        if settings.has_hook and group.replicate_group is not None and not group.takes_all_reduce:
            yield (
                f"HSDP's all-reduce between replicas stays exact: {_OLD_TORCH}. Upgrade, or shard over all ranks: "
                "the hook then sends one copy between machines."
            )
    if any(parameter.is_tensor_parallel for group in groups for parameter in group.parameters):
        yield "The traffic of tensor parallelism stays exact. The hook acts only on FSDP2's."
    if settings.bucket_cap_mb is not None:
        yield "`bucket_cap_mb` has no effect under FSDP2, which sends one parameter group at a time."
