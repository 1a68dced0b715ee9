"""Which rows `comm-bench` is to time, and what a row holds."""

from collections.abc import Mapping, Sequence
from statistics import median, quantiles
from typing import NamedTuple, TypedDict

from ...config.engine_options import within_node_choices
from ...config.table import HOOKS, WITHIN_NODE


FLOOR_NAME = "floor"
# Ends the name of a row that also compresses the weights.
WITH_WEIGHTS = "+weights"
FEWEST_STEPS = 3
# So that PowerSGD compresses within the warm-up, at a rank that is worth using.
_LOW_RANK = {"matrix_approximation_rank": 4, "start_powerSGD_iter": 2}


class Plan(NamedTuple):
    """A row ends after `steps` steps, or once it has `FEWEST_STEPS` and has taken `seconds`."""

    hooks: list[str]
    within_node: str
    steps: int
    seconds: float


class Row(TypedDict, total=False):
    """The figures of one case. One with an `error` has no timings, and `table.add_ratios` fills in the last two."""

    hook: str
    options: dict
    error: str | None
    step_ms: float
    spread_ms: float
    steps: int
    bytes_per_step: float | None
    bytes_within_node: float | None
    bytes_between_nodes: float | None
    gradient_error: float | None
    stats: dict[str, float]
    speedup: float
    over_floor: float


def options_for(name: str, within_node: str) -> dict[str, object]:
    """Those that a hook is timed with, and `within_node` if the hook can follow it."""
    hook = HOOKS.get(name)
    options: dict[str, object] = {**_LOW_RANK} if hook and hook.start_option else {}
    if hook and within_node != WITHIN_NODE.default and within_node in within_node_choices(HOOKS.values(), hook):
        options[WITHIN_NODE.name] = within_node
    return options


def failed_row(name: str, options: Mapping, error: str) -> Row:
    return {"hook": name, "options": dict(options), "error": error, "step_ms": None, "bytes_per_step": None}  # type: ignore[typeddict-item]


def timed_row(name: str, options: Mapping, times: Sequence[float], stats: dict[str, float], counted: int) -> Row:
    """`stats` are those of `comm_stats` over `counted` steps, or empty if the bytes are unknown."""
    within = between = sent = 0.0 if name == FLOOR_NAME else None
    if stats:
        within, between = stats["bytes_within_node"] / counted, stats["bytes_between_nodes"] / counted
        sent = within + between
    low, _, high = quantiles(times, method="inclusive") if len(times) > 1 else [times[0]] * 3
    return {
        "hook": name,
        "options": dict(options),
        "error": None,
        "step_ms": 1000 * median(times),
        "spread_ms": 1000 * (high - low),
        "steps": len(times),
        "bytes_per_step": sent,
        "bytes_within_node": within,
        "bytes_between_nodes": between,
        "gradient_error": stats.get("relative_error"),
        "stats": stats,
    }
