"""Draws the two plots of the manual."""

from pathlib import Path

from loss import SLOW_LINK_MBIT
from matplotlib.figure import Figure


_LABELS = {"no": "plain DDP", "torch_fp16": "torch's FP16 hook", "floor": "floor (sends nothing)"}


def plot_loss_against_time(curves: dict, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for hook, curve in curves.items():
        seconds, loss = curve[-1]
        label = f"{_LABELS.get(hook, hook)}: {loss:.3f} in {seconds:.0f} s"
        axes.plot(*zip(*curve), marker="o", markevery=[-1], label=label)
    axes.set(xlabel="Seconds of training", ylabel="Held-out loss (nats a byte)")
    axes.set_title(f"The same 600 steps of a small GPT, two ranks, {SLOW_LINK_MBIT} Mbit/s")
    axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def plot_step_against_link(speed: dict, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for name in (name for name in speed["100"] if all(name in rows for rows in speed.values())):
        times = [rows[name]["step_ms"] for rows in speed.values()]
        axes.plot(list(speed), times, "--" if name == "floor" else "-", marker="o", label=_LABELS.get(name, name))
    axes.set(xlabel="Link (Mbit/s)", ylabel="Milliseconds a step", yscale="log", title="The reference workload")
    ticks = [300, 500, 1000, 2000, 4000]
    axes.set_yticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)
