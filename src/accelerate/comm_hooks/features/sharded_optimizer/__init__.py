"""ZeRO (Rajbhandari et al., 2020) on DDP: each rank keeps the state of, and steps, a shard of every parameter."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ....utils.value_parsers import boolean
from ...config.schema import Feature, Field, Question


if TYPE_CHECKING:
    from ...config.settings import Settings


def _review(settings: "Settings") -> "Settings":
    """`shard_gradients` implies `shard_optimizer`. If that is set to false, the stronger source decides."""
    from ...config.settings import PRECEDENCE

    if "shard_gradients" not in settings.fields:
        return settings
    if "shard_optimizer" in settings.sources.keys() - settings.fields.keys():
        on, off = settings.sources["shard_gradients"], settings.sources["shard_optimizer"]
        conflict = f"it needs `shard_optimizer`, which {off} sets to false"
        if on == off:
            raise ValueError(f"`shard_gradients` cannot be used: {conflict}. Remove one of the two.")
        if PRECEDENCE.index(off) < PRECEDENCE.index(on):
            return settings.with_notice(f"`shard_gradients` has no effect: {conflict}.", drop="shard_gradients")
    if not (settings.built_in and settings.built_in.scatters):
        settings = settings.with_notice(f"`shard_gradients` leaves gradients whole, as {settings.hook_clause}.")
    return replace(settings, fields={"shard_gradients": True, **settings.fields, "shard_optimizer": True})


SHARD_OPTIMIZER = Field(
    "shard_optimizer",
    boolean,
    False,
    "Shards the optimizer's state across processes",
    Question(
        "Do you want to shard the optimizer's state across processes (ZeRO)?",
        when=lambda interview: interview.parallelism == "DDP",
    ),
    needs_ddp=True,
    acts_on_optimizer=True,
)
SHARD_GRADIENTS = Field(
    "shard_gradients",
    boolean,
    False,
    "Also reduce-scatters gradients, which sends less and restricts the use of `.grad`. Implies `shard_optimizer`",
    Question(
        "Do you want to shard the gradients too? That sends less, but a script can then no longer read `.grad`.",
        when=lambda interview: bool(interview.answers.get("shard_optimizer")) and interview.hook.scatters,
    ),
    needs_ddp=True,
    acts_on_optimizer=True,
)

FEATURE = Feature(fields=(SHARD_OPTIMIZER, SHARD_GRADIENTS), review=_review)
