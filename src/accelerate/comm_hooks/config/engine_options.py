"""The options that every hook on the engine takes: `exclude` and `within_node`."""

from typing import TYPE_CHECKING

from ...utils.value_parsers import choose, patterns
from .schema import Hook, Option, Question


if TYPE_CHECKING:
    from .settings import Settings


# The values of `within_node` that round nothing.
UNROUNDED = ("auto", "exact", "flat")


def unrounded(within_node: str) -> str:
    """The nearest value that rounds nothing."""
    return within_node if within_node in UNROUNDED else "exact"


def within_node_choices(hook: Hook | None = None) -> dict[str, str]:
    """The values that `hook` can follow, or that any can, each with its description."""
    from .table import HOOKS

    # Error feedback makes up for what the hook itself leaves out, and would not see an earlier rounding.
    rounds = hook is None or hook.scatters
    return {
        "auto": "as `exact`, but on GPUs the 16-bit hooks use NCCL's own all-reduce",
        "exact": "average within each machine, and compress only between machines",
        **{each.name: each.as_intra_node for each in reversed(HOOKS.values()) if rounds and each.as_intra_node},
        "flat": "treat all ranks alike, whatever their machine",
    }


EXCLUDE = Option("exclude", patterns, (), "Patterns of parameter names to send exact", in_wizard=True)
WITHIN_NODE = Option(
    "within_node",
    lambda value: choose(value, within_node_choices(), "value"),
    "auto",
    "What the ranks of one machine send each other",
    question=Question(
        "What should the ranks of one machine send each other?",
        when=lambda interview: bool(interview.answers) and interview.num_machines > 1,
        menu=lambda interview: within_node_choices(interview.hook),
    ),
    outlasts_hook=True,
)


def review(settings: "Settings") -> "Settings":
    """Adds a notice for each of the two that has nothing to act on."""
    hook, reason = settings.built_in, settings.hook_clause
    if EXCLUDE.name in settings.options and not settings.compresses:
        settings = settings.with_notice(f"`comm_state_option` exclude has no effect: {reason}.", drop=EXCLUDE.name)
    if (value := settings.options.get(WITHIN_NODE.name)) is None:
        return settings
    if not (settings.needs_ddp or (hook and settings.compresses)):
        return settings.with_notice(f"`within_node` has no effect, unless on a `ZeroRedundancyOptimizer`: {reason}.")
    if value not in (within_node_choices(hook) if hook else UNROUNDED):
        notice = f"`within_node={value}` has no effect: {reason}, which takes `auto`, `exact` or `flat`."
        return settings.with_notice(notice, drop=WITHIN_NODE.name)
    return settings
