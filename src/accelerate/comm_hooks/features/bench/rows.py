"""
Describes what a `comm-bench` run is to time (`Plan`), and the result for one hook (`Row`), which is one line of the
printed table.
"""

from collections.abc import Mapping, Sequence
from statistics import median, quantiles
from typing import NamedTuple, TypedDict

from ...config.engine_options import within_node_choices
from ...config.table import HOOKS, WITHIN_NODE


# The row in which no gradients are sent. Its step time is the best that any hook could reach.
FLOOR_NAME = "floor"
# The suffix of a row that compresses the weights as well as the gradients, as in "int4+weights".
WITH_WEIGHTS = "+weights"
# A row's time limit applies only after this many timed steps.
FEWEST_STEPS = 3
# These options make PowerSGD start to compress during the warm-up steps, at a matrix rank that is worth using.
_POWER_SGD_OPTIONS = {"matrix_approximation_rank": 4, "start_powerSGD_iter": 2}


class Plan(NamedTuple):
    """
    What `comm-bench` asks the script's process to time.

    Attributes:
        hooks: The names of the hooks to time. Training without a hook, and a run that sends nothing, are always timed
            too.
        within_node: The user's `within_node` option, which says how gradients travel within one machine.
        steps: The most steps to time for one hook.
        seconds: The timing of a hook ends early once its timed steps have taken this long and number at least
            `FEWEST_STEPS`.
    """

    hooks: list[str]
    within_node: str
    steps: int
    seconds: float


class Row(TypedDict, total=False):
    """
    The measurements for one communication hook, which make one line of `comm-bench`'s table. `--json` writes these
    keys. A row whose `error` is set has no timings.

    Attributes:
        hook: The row's name: a hook's name, the same with "+weights" if the weights were compressed too, or "floor"
            for the run that sends nothing.
        options: The options that the hook was timed with.
        error: Why the hook could not be timed, or `None`.
        step_ms: The median time of a step.
        spread_ms: The interquartile range of the step times.
        steps: The number of timed steps.
        bytes_per_step: What one rank sent in a step, or `None` if that is unknown.
        bytes_within_node: The part of `bytes_per_step` that stayed within the rank's machine.
        bytes_between_nodes: The part of `bytes_per_step` that went to other machines.
        gradient_error: The norm of the averaged gradient's error, divided by the norm of the exact average. It is
            `None` if it was not measured.
        stats: The figures of `comm_stats` for the timed steps.
        speedup: The step time without a hook divided by this row's. `table.add_ratios` fills it in.
        over_floor: This row's step time divided by that of the "floor" row. `table.add_ratios` fills it in.
    """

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
    """
    Returns the options with which `comm-bench` times the communication hook called `name`.

    PowerSGD gets matrix rank 4 and starts to compress at step 2. `within_node` is the user's choice of how gradients
    travel between the ranks of one machine. It is included if it is not the default and the hook supports that value.
    A hook that is not built in gets no options.
    """
    hook = HOOKS.get(name)
    options: dict[str, object] = {**_POWER_SGD_OPTIONS} if hook and hook.start_option else {}
    if hook and within_node != WITHIN_NODE.default and within_node in within_node_choices(HOOKS.values(), hook):
        options[WITHIN_NODE.name] = within_node
    return options


def failed_row(name: str, options: Mapping, error: str) -> Row:
    """
    Returns the row of `comm-bench`'s table for the hook `name`, which could not be timed with `options`. The row has
    `error` as the reason, and no timings.
    """
    return {"hook": name, "options": dict(options), "error": error, "step_ms": None, "bytes_per_step": None}  # type: ignore[typeddict-item]


def timed_row(name: str, options: Mapping, times: Sequence[float], stats: dict[str, float], counted: int) -> Row:
    """
    Returns the row of `comm-bench`'s table for the hook `name`, whose steps under `options` took `times`, in seconds.

    `stats` holds the figures of `Accelerator.comm_stats`, accumulated over `counted` steps. It is empty if the bytes
    were not counted. The row's byte counts are then `None`, or zero if `name` is "floor", the run that sends nothing.
    """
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
