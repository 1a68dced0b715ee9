"""
Turns the timings that `comm-bench` has measured, one row for each hook, into a text table, a bar chart, and the
candidates from which a hook is recommended.
"""

from ...config.schema import Hook
from ...config.table import HOOKS, NO_HOOK
from ..auto.candidates import CANDIDATES
from ..report.advice import LEAST_GAIN, Candidate
from .rows import FLOOR_NAME, WITH_WEIGHTS, Row


_WHAT_IS_NOT_TIMED = (
    "A step replays the modules' forward and backward passes and the optimizer's step. It leaves out loading data,\n"
    "clipping, logging and code outside the modules, and the time that those take lowers a run's speed-up."
)


def _row_named(rows: list[Row], name: str) -> Row:
    return next(row for row in rows if row["hook"] == name)


def add_ratios(rows: list[Row]) -> None:
    """
    Adds the keys `speedup` and `over_floor`, in place, to each row of `comm-bench`'s results that was timed. A row
    holds the measurements for one communication hook.

    `speedup` is the step time without a hook divided by the row's. `over_floor` is the row's step time divided by that
    of the `floor` row (a run that sends nothing). `over_floor` is left out if that run could not be timed.
    """
    floor = _row_named(rows, FLOOR_NAME)
    for row in rows:
        if not row["error"]:
            row["speedup"] = _row_named(rows, NO_HOOK.name)["step_ms"] / row["step_ms"]
        if not (row["error"] or floor["error"]):
            row["over_floor"] = row["step_ms"] / floor["step_ms"]


def _gradient_error_of(row: Row, hook: Hook) -> float:
    """
    Returns the relative error that `hook` causes in the averaged gradients: the value that `comm-bench` measured in
    `row`, or else the upper bound that the hook's class declares.

    For example, no error is measured under local steps (`sync_every` above 1), so the recommendation then compares the
    bounds.
    """
    return hook.implementation().average_error_bound if row["gradient_error"] is None else row["gradient_error"]


def candidates_of(rows: list[Row]) -> list[Candidate]:
    """
    Converts `comm-bench`'s results, one row for each timed hook, to the `Candidate` tuples from which `recommend`
    picks the hook to recommend.

    The row for training without a hook is included. The `floor` row (a run that sends nothing), rows that hold an
    error in place of timings, and the rows of hooks that are not built in are left out.
    """
    return [
        Candidate(row["hook"], hook, row["options"], row["step_ms"], row["spread_ms"], _gradient_error_of(row, hook))
        for row in rows
        if not row["error"] and (hook := HOOKS.get(row["hook"].removesuffix(WITH_WEIGHTS)))
    ]


def _megabytes(amount: float | None) -> str:
    return "-" if amount is None else f"{amount / 1e6:.2f}"


def format_table(rows: list[Row], plain: str = "plain DDP") -> str:
    """
    Returns `comm-bench`'s table as text, with one line for each timed hook in `rows`, followed by notes on how to read
    it. Call `add_ratios(rows)` first, which fills in the speed-ups.

    `plain` is what the notes call training with no hook, such as "plain DDP" or "plain FSDP2".
    """
    width = max(len(row["hook"]) for row in rows)
    several_nodes = any(row.get("bytes_between_nodes") for row in rows)
    heading = "MB between  MB within" if several_nodes else "MB a step"
    lines = [f"{'hook':<{width}}  {'step (ms)':>16}  speed-up  x floor  {heading}  gradient error"]
    for row in rows:
        if row["error"]:
            lines.append(f"{row['hook']:<{width}}  failed: {row['error']}")
            continue
        sent = f"{_megabytes(row['bytes_per_step']):>9}"
        if several_nodes:
            sent = f"{_megabytes(row['bytes_between_nodes']):>10}  {_megabytes(row['bytes_within_node']):>9}"
        error = "-" if row["gradient_error"] is None else f"{row['gradient_error']:.2%}"
        over_floor = f"{row['over_floor']:.2f}" if "over_floor" in row else "-"
        lines.append(
            f"{row['hook']:<{width}}  {row['step_ms']:>7.1f} +- {row['spread_ms'] / 2:>5.1f}  "
            f"{row['speedup']:>7.2f}x  {over_floor:>7}  {sent}  {error:>14}"
        )
    lines.append(f"`floor` sends nothing and `no` is {plain}. Medians, +- half the interquartile range.")
    lines.append(_WHAT_IS_NOT_TIMED)
    if several_nodes:
        lines.append("The MB are what one rank sends in a step: between machines, and within its own.")
    lines.append("The gradient error is the norm of the error over that of the exact average.")
    for bits in filter(None, (row.get("stats", {}).get("auto_bits") for row in rows)):
        lines.append(f"`auto` chose `{next(name for name, sent in CANDIDATES.items() if sent == bits)}`.")
    if (_row_named(rows, FLOOR_NAME)["step_ms"] or 0) > (1 + LEAST_GAIN) * _row_named(rows, NO_HOOK.name)["step_ms"]:
        lines.append(f"The floor came out slower than {plain}, so these timings drift. Repeat on idle machines.")
    return "\n".join(lines)


def plot(rows: list[Row], path: str, plain: str = "plain DDP") -> None:
    """
    Saves a bar chart of `comm-bench`'s step times to the image file `path`, with one bar for each hook in `rows` that
    could be timed. Call `add_ratios(rows)` first, which fills in the speed-ups that label the bars.

    `plain` is what the title calls training with no hook.
    """
    from matplotlib.figure import Figure

    timed = [row for row in reversed(rows) if not row["error"]]
    figure = Figure(figsize=(7, 1.2 + 0.35 * len(timed)), layout="constrained")
    axes = figure.subplots()
    times, spreads = [row["step_ms"] for row in timed], [row["spread_ms"] / 2 for row in timed]
    bars = axes.barh([row["hook"] for row in timed], times, xerr=spreads)
    axes.bar_label(bars, [f"{row['speedup']:.2f}x" for row in timed], padding=4)
    axes.set(xlabel="Milliseconds a step", title=f"Step time, and speed-up over {plain}")
    axes.margins(x=0.12)
    figure.savefig(path)
