"""Turns measured rows into a table, a recommendation and a plot."""

from ...config.schema import Hook
from ...config.table import HOOKS, NO_HOOK
from ..auto import CANDIDATES
from ..auto.policy import TOLERANCE
from .rows import FLOOR_NAME, WITH_WEIGHTS, Row


# A hook must beat plain DDP by this much, and by more than the timings' spread, to be worth its rounding.
_WORTH_IT = 1.05


def _row(rows: list[Row], name: str) -> Row:
    return next(row for row in rows if row["hook"] == name)


def _hook_of(row: Row) -> Hook | None:
    """The built-in hook of a row that was timed."""
    return None if row["error"] else HOOKS.get(row["hook"].removesuffix(WITH_WEIGHTS))


def add_ratios(rows: list[Row]) -> None:
    floor = _row(rows, FLOOR_NAME)
    for row in rows:
        if not row["error"]:
            row["speedup"] = _row(rows, NO_HOOK.name)["step_ms"] / row["step_ms"]
        if not (row["error"] or floor["error"]):
            row["over_floor"] = row["step_ms"] / floor["step_ms"]


def recommend(rows: list[Row]) -> str | None:
    """The most exact of the fastest hooks that keep the loss, if any pays."""
    plain = _row(rows, NO_HOOK.name)
    paying = [
        row
        for row in rows
        if (hook := _hook_of(row))
        and hook.name != "auto"
        and not hook.costs_loss
        and plain["step_ms"]
        > max(_WORTH_IT * row["step_ms"], row["step_ms"] + (row["spread_ms"] + plain["spread_ms"]) / 2)
    ]
    fastest = [row for row in paying if row["step_ms"] <= TOLERANCE * min(other["step_ms"] for other in paying)]
    return min(fastest, key=lambda row: row["gradient_error"] or 0)["hook"] if fastest else None


def _megabytes(amount: float | None) -> str:
    return "-" if amount is None else f"{amount / 1e6:.2f}"


def format_link(machines: str, device: str, link: dict[str, float]) -> str:
    rate, latency = link["mbit_per_s"], link["latency_ms"]
    return f"{machines} on {device}. Link: {rate:,.0f} Mbit/s, {latency:.2f} ms for a small all-reduce."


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
    if several_nodes:
        lines.append("The MB are what one rank sends in a step: between machines, and within its own.")
    lines.append("The gradient error is the norm of the error over that of the exact average.")
    for bits in filter(None, (row.get("stats", {}).get("auto_bits") for row in rows)):
        lines.append(f"`auto` chose `{next(name for name, sent in CANDIDATES.items() if sent == bits)}`.")
    if (_row(rows, FLOOR_NAME)["step_ms"] or 0) > _WORTH_IT * _row(rows, NO_HOOK.name)["step_ms"]:
        lines.append(f"The floor came out slower than {plain}, so these timings drift. Repeat on idle machines.")
    return "\n".join(lines)


def format_advice(rows: list[Row], hook: str | None, plain: str = "plain DDP") -> str:
    chosen = _row(rows, hook or NO_HOOK.name)
    lossy = [
        row["hook"]
        for row in rows
        if (built_in := _hook_of(row)) and built_in.costs_loss and row["step_ms"] * _WORTH_IT < chosen["step_ms"]
    ]
    caveat = (
        f"Faster a step but known to cost loss, so compare a full run first: {', '.join(lossy)}.\n" if lossy else ""
    )
    if hook is None:
        return f"{caveat}No hook pays on this link and workload. Keep {plain}."
    name, options = hook.removesuffix(WITH_WEIGHTS), chosen.get("options", {})
    flags, keys = f"--ddp_comm_hook {name}", f"  ddp_comm_hook: {name}"
    if options:
        flags += " --ddp_comm_state_option " + ",".join(f"{option}={value}" for option, value in options.items())
        keys += "\n  ddp_comm_state_option:" + "".join(f"\n    {option}: {value}" for option, value in options.items())
    return (
        f"{caveat}Recommendation: {hook}, {chosen['speedup']:.2f}x as fast as {plain}.\n"
        f"As a flag:\n  accelerate launch {flags} ...\n"
        f"In the config file:\nddp_config:\n{keys}"
    )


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
