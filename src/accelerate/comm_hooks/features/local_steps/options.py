"""
Declares the settings of local steps (`sync_every`, `start_localSGD_iter` and `outer_momentum`), the rules for
combining them with other settings, and the keys under which a checkpoint holds their state.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, cast

from torch import Tensor

from ....utils.value_parsers import fold, number, show
from ...config.engine_options import UNROUNDED
from ...config.schema import Field, Option, Question, StateKey


if TYPE_CHECKING:
    from ...config.settings import Settings
    from ...handle import Handle


def _parse_start(value: object) -> int | str:
    """Parses `start_localSGD_iter` into `"auto"` or a whole number of at least 0, or raises `ValueError`."""
    try:
        return "auto" if fold(str(value)) == "auto" else number(0, whole=True)(value)
    except ValueError:
        raise ValueError(f"expected `auto` or a whole number of at least 0, got {show(value)}") from None


SYNC_EVERY = Field(
    "sync_every",
    number(1, whole=True),
    1,
    "Machines average each weight once in this many steps, in place of its gradient at every step",
    Question(
        "After how many steps should machines average their weights? 1 is ordinary DDP, and more can cost loss",
        when=lambda interview: interview.parallelism == "DDP"
        and interview.hook.supports_reduce_scatter
        and not interview.answers.get("shard_optimizer"),
        yes=None,
    ),
    needs_ddp=True,
)
START = Option(
    "start_localSGD_iter",
    _parse_start,
    "auto",
    "With `sync_every`, how many steps of ordinary DDP come first. `auto` takes them whenever the weights move fast",
    outlasts_hook=True,
)
MOMENTUM = Option(
    "outer_momentum",
    number(0, 0.99),
    0.7,
    "With `sync_every`, the decay of the momentum on the replicas' mean change. 0 is plain averaging",
    outlasts_hook=True,
)


def with_fixed_codec(settings: "Settings") -> "Settings":
    """
    Returns `settings` with `comm_hook=auto` replaced by the hook that its option `pin` names, or else by `int8`.

    Settings with any other hook are returned as they are. `auto` chooses a compression by timing the exchange of
    gradients, so it cannot choose one for the exchange of weights.
    """
    return replace(settings, hook=settings.option("pin") or "int8") if settings.hook == "auto" else settings


def review(settings: "Settings") -> "Settings":
    """
    Checks `sync_every`, the setting that turns on local steps, against the other settings, and returns those to use.

    With `sync_every`, it raises `ValueError` if the hook can send only gradients, or if a setting such as
    `shard_optimizer` changes how the optimizer steps. It replaces the hook `auto` by a fixed hook. Without
    `sync_every`, it drops the options that only local steps use. The result carries a warning for each setting that
    was replaced or has no effect.
    """
    if SYNC_EVERY.name not in settings.fields:
        for name in (option.name for option in (START, MOMENTUM) if option.name in settings.options):
            settings = settings.with_notice(f"`{name}` has no effect without `sync_every`.", drop=name)
        return settings
    if not (settings.built_in and settings.built_in.supports_reduce_scatter):
        raise ValueError(
            f"`sync_every` sends changes in the weights, and the hook {settings.name} takes only gradients. "
            "Use `int4` or `int8`, or leave `sync_every` out."
        )
    if names := settings.acts_on_optimizer:
        raise ValueError(
            f"`sync_every` needs every rank to step the whole model. Turn `{names[0]}` or `sync_every` off."
        )
    if (within_node := settings.option("within_node")) not in UNROUNDED:
        notice = f"`within_node={within_node}` has no effect on local steps, where a machine's own traffic is exact."
        settings = settings.with_notice(notice)
    if (fixed := with_fixed_codec(settings)) is not settings:
        return fixed.with_notice(f"`auto` has nothing to time under `sync_every`, so the hook is {fixed.name}.")
    return settings


def period_of(handle: "Handle") -> int:
    """
    Returns the `sync_every` of the handle's model: the number of steps in which each weight is averaged once.

    The result is 1 if `sync_every` is not set, or if the model has only one rank.
    """
    return handle.settings.fields.get(SYNC_EVERY.name, 1) if handle.peers.size() > 1 else 1


def _validate_count(value: object) -> str | None:
    """Returns `None` if a checkpoint's step count is an `int` of at least 0, or else an error text."""
    return None if type(value) is int and value >= 0 else f"is {show(value)}"


def _validate_velocity(value: object, parameter: Tensor) -> str | None:
    """
    Returns `None` if `value` can be the saved `outer_momentum` buffer of `parameter`, or else an error text.

    The value must be a dense, finite floating-point tensor in the shape of `as_real(parameter)`.
    """
    shape = (*parameter.shape, 2) if parameter.is_complex() else tuple(parameter.shape) or (1,)
    fits = isinstance(value, Tensor) and value.is_floating_point() and not value.is_sparse and value.shape == shape
    return None if fits and cast(Tensor, value).isfinite().all() else f"is no finite tensor of the shape {shape}"


COUNT = StateKey("local_steps", 0, _validate_count, is_optional=True)
VELOCITIES = StateKey("outer_velocities", {}, _validate_velocity, by_parameter=True, is_optional=True)
