"""Turns measured rows into a table and a plot."""

from ...config.schema import Hook
from ...config.table import HOOKS, NO_HOOK
from ..auto.candidates import CANDIDATES
from ..report.advice import LEAST_GAIN, Candidate
from .rows import FLOOR_NAME, WITH_WEIGHTS, Row


_LEFT_OUT = (
    "A step replays the modules' forward and backward passes and the optimizer's step. It leaves out loading data,\n"
    "clipping, logging and code outside the modules, and the time that those take lowers a run's speed-up."
)


def _row(rows: list[Row], name: str) -> Row:
    return next(row for row in rows if row["hook"] == name)


def add_ratios(rows: list[Row]) -> None:
    floor = _row(rows, FLOOR_NAME)
    for row in rows:
        if not row["error"]:
            row["speedup"] = _row(rows, NO_HOOK.name)["step_ms"] / row["step_ms"]
        if not (row["error"] or floor["error"]):
            row["over_floor"] = row["step_ms"] / floor["step_ms"]


def _error_of(row: Row, hook: Hook) -> float:
    """The measured gradient error. Rows under local steps have none, and are ranked by their hooks' bounds."""
    return hook.implementation().average_error_bound if row["gradient_error"] is None else row["gradient_error"]


def candidates_of(rows: list[Row]) -> list[Candidate]:
    """The rows of plain training and of the built-in hooks, as the adviser takes them."""
    return [
        Candidate(row["hook"], hook, row["options"], row["step_ms"], row["spread_ms"], _error_of(row, hook))
        for row in rows
        if not row["error"] and (hook := HOOKS.get(row["hook"].removesuffix(WITH_WEIGHTS)))
    ]


def _megabytes(amount: float | None) -> str:
    return "-" if amount is None else f"{amount / 1e6:.2f}"


def format_table(rows: list[Row], plain: str = "plain DDP") -> str:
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
    lines.append(_LEFT_OUT)
    if several_nodes:
        lines.append("The MB are what one rank sends in a step: between machines, and within its own.")
    lines.append("The gradient error is the norm of the error over that of the exact average.")
    for bits in filter(None, (row.get("stats", {}).get("auto_bits") for row in rows)):
        lines.append(f"`auto` chose `{next(name for name, sent in CANDIDATES.items() if sent == bits)}`.")
    if (_row(rows, FLOOR_NAME)["step_ms"] or 0) > (1 + LEAST_GAIN) * _row(rows, NO_HOOK.name)["step_ms"]:
        lines.append(f"The floor came out slower than {plain}, so these timings drift. Repeat on idle machines.")
    return "\n".join(lines)


def plot(rows: list[Row], path: str, plain: str = "plain DDP") -> None:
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
