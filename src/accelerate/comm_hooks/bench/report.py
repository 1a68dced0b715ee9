"""Turns measured rows into a table, a recommendation and a plot."""

from ..config.table import AUTO_CANDIDATES, HOOKS
from ..reducers.auto_policy import TOLERANCE
from .measure import FLOOR, PLAIN, Row


# A hook must beat plain DDP by this much, and by more than the timings' spread, to be worth its rounding.
_WORTH_IT = 1.05


def _row(rows: list[Row], name: str) -> Row:
    return next(row for row in rows if row["hook"] == name)


def add_ratios(rows: list[Row]) -> None:
    for row in rows:
        if not row["error"]:
            row["speedup"] = _row(rows, PLAIN.name)["step_ms"] / row["step_ms"]
            row["over_floor"] = row["step_ms"] / _row(rows, FLOOR.name)["step_ms"]


def recommend(rows: list[Row]) -> str | None:
    """The most exact of the fastest hooks that keep the loss, if any pays."""
    plain = _row(rows, PLAIN.name)
    paying = [
        row
        for row in rows
        if not row["error"]
        and row["hook"] in HOOKS
        and row["hook"] != "auto"
        and not HOOKS[row["hook"]].costs_loss
        and plain["step_ms"]
        > max(_WORTH_IT * row["step_ms"], row["step_ms"] + (row["spread_ms"] + plain["spread_ms"]) / 2)
    ]
    fastest = [row for row in paying if row["step_ms"] <= TOLERANCE * min(other["step_ms"] for other in paying)]
    return min(fastest, key=lambda row: row["gradient_error"] or 0)["hook"] if fastest else None


def _megabytes(amount: float | None) -> str:
    return "-" if amount is None else f"{amount / 1e6:.2f}"


def format_table(rows: list[Row]) -> str:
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
        lines.append(
            f"{row['hook']:<{width}}  {row['step_ms']:>7.1f} +- {row['spread_ms'] / 2:>5.1f}  "
            f"{row['speedup']:>7.2f}x  {row['over_floor']:>7.2f}  {sent}  {error:>14}"
        )
    lines.append("`floor` sends nothing and `no` is plain DDP. Medians, +- half the interquartile range.")
    if several_nodes:
        lines.append("The MB are what one rank sends in a step: between machines, and within its own.")
    lines.append("The gradient error is the norm of the error over that of the exact average.")
    for bits in filter(None, (row.get("stats", {}).get("auto_bits") for row in rows)):
        lines.append(f"`auto` chose `{next(name for name, sent in AUTO_CANDIDATES.items() if sent == bits)}`.")
    if _row(rows, FLOOR.name)["step_ms"] > _WORTH_IT * _row(rows, PLAIN.name)["step_ms"]:
        lines.append("The floor came out slower than plain DDP, so these timings drift. Repeat on idle machines.")
    return "\n".join(lines)


def format_advice(rows: list[Row], hook: str | None) -> str:
    chosen = _row(rows, hook or PLAIN.name)
    lossy = [
        row["hook"]
        for row in rows
        if not row["error"]
        and row["hook"] in HOOKS
        and HOOKS[row["hook"]].costs_loss
        and row["step_ms"] * _WORTH_IT < chosen["step_ms"]
    ]
    caveat = (
        f"Faster a step but known to cost loss, so compare a full run first: {', '.join(lossy)}.\n" if lossy else ""
    )
    if hook is None:
        return f"{caveat}No hook pays on this link and workload. Keep plain DDP."
    flags, keys = f"--ddp_comm_hook {hook}", f"  ddp_comm_hook: {hook}"
    if within_node := chosen.get("options", {}).get("within_node"):
        flags += f" --ddp_comm_state_option within_node={within_node}"
        keys += f"\n  ddp_comm_state_option:\n    within_node: {within_node}"
    return (
        f"{caveat}Recommendation: {hook}, {chosen['speedup']:.2f}x as fast as plain DDP.\n"
        f"As a flag:\n  accelerate launch {flags} ...\n"
        f"In the config file:\nddp_config:\n{keys}"
    )


def plot(rows: list[Row], path: str) -> None:
    from matplotlib.figure import Figure

    timed = [row for row in reversed(rows) if not row["error"]]
    figure = Figure(figsize=(7, 1.2 + 0.35 * len(timed)), layout="constrained")
    axes = figure.subplots()
    times, spreads = [row["step_ms"] for row in timed], [row["spread_ms"] / 2 for row in timed]
    bars = axes.barh([row["hook"] for row in timed], times, xerr=spreads)
    axes.bar_label(bars, [f"{row['speedup']:.2f}x" for row in timed], padding=4)
    axes.set(xlabel="Milliseconds a step", title="Step time, and speed-up over plain DDP")
    axes.margins(x=0.12)
    figure.savefig(path)
