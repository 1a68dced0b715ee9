"""
Shards the optimizer's state across DDP's ranks, as in ZeRO (Rajbhandari et al., 2020).

Each rank keeps the optimizer state of one shard of every parameter, and updates only that shard. The weights stay
whole on every rank. A training step goes like this:

1. The backward pass all-reduces the gradients. Under `shard_gradients` it reduce-scatters them instead, so that each
   rank receives the average of only its own shards (`gradients.py`).
2. `optimizer.step()` runs the real torch optimizer on this rank's shards (`stepping.py`).
3. The ranks all-gather the new weights, or else each shard's update in 8 or 4 bits (`gather.py`).

The script goes on using the same optimizer object, and `state_dict()` returns the unsharded format (`state.py`). A
shard that the script can reach, in `.grad` or in `optimizer.state`, is wrapped in a tensor subclass. That "guard"
raises on any use that needs the other ranks' shards (`guard.py`).

Start reading at `prepare.py`, which `Accelerator` calls, and go on to `entry.py` and `optimizer.py`. This file only
declares the two settings.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from ....utils.value_parsers import boolean
from ...config.schema import Feature, Field, Question


if TYPE_CHECKING:
    from ...config.settings import Settings


def _review(settings: "Settings") -> "Settings":
    """
    Returns `settings` with `shard_optimizer` turned on if `shard_gradients` is on, since the second needs the first.

    If the user has set `shard_optimizer` to false, the place with the higher precedence decides. For example, a
    command-line flag beats the config file. If the false value wins, `shard_gradients` is dropped, with a warning to
    print later. If both values were set in the same place, this raises. A warning is also added if `shard_gradients`
    stays on but the communication hook cannot reduce-scatter.
    """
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
    if not (settings.built_in and settings.built_in.supports_reduce_scatter):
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
        when=lambda interview: bool(interview.answers.get("shard_optimizer"))
        and interview.hook.supports_reduce_scatter,
    ),
    needs_ddp=True,
    acts_on_optimizer=True,
)

FEATURE = Feature(fields=(SHARD_OPTIMIZER, SHARD_GRADIENTS), review=_review)
