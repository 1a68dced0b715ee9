"""Runs the benchmarks, updates results.json and the manual's plots, and prints each target. Keep the machine idle."""

import argparse
import json
from pathlib import Path

import torch
from loss import measure_curves, measure_loss, measure_seeds
from memory import measure_memory
from network import two_hosts
from overhead import measure_overhead
from plots import plot_loss_against_time, plot_step_against_link
from speed import measure_buckets, measure_recovery, measure_scaling, measure_speed
from targets import print_targets


RESULTS = Path(__file__).with_name("results.json")
PLOTS = Path(__file__).resolve().parents[1] / "docs/source/comm_hooks"
SECTIONS = {
    "speed": measure_speed,
    "recovery": measure_recovery,
    "curves": measure_curves,
    "scaling": measure_scaling,
    "memory": measure_memory,
    "overhead": measure_overhead,
    "buckets": measure_buckets,
    "loss": measure_loss,
    "seeds": measure_seeds,
}
SLOW = ("loss", "seeds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all but the last two")
    names = parser.parse_args().sections or [name for name in SECTIONS if name not in SLOW]
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"unknown section {', '.join(unknown)}; choose from {', '.join(SECTIONS)}")
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    with two_hosts() as hosts:
        for name in names:
            print(f"Measuring {name}...", flush=True)
            results.update({"torch": torch.__version__, name: SECTIONS[name](hosts)})
            rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.6g}"))
            lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rounded.items())
            RESULTS.write_text(f"{{\n{lines}\n}}\n")
    if "curves" in names:
        plot_loss_against_time(results["curves"], PLOTS / "loss_against_time.png")
    if "speed" in names:
        plot_step_against_link(results["speed"], PLOTS / "step_against_link.png")
    print_targets({name: results[name] for name in names})


if __name__ == "__main__":
    main()
