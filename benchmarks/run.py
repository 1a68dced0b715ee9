"""Runs the benchmarks, updates results.json and the manual's plots, and prints each target. Keep the machine idle."""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import torch
from codec_speed import measure_codecs
from fast_link import measure_all_reduce, measure_casts, measure_lora
from fewer_bytes import measure_latency, measure_local_steps, measure_sharded_weights, measure_start_up
from host import measure_host
from hsdp import measure_hsdp, measure_hsdp_loss
from interfaces import measure_interfaces, measure_one_row
from local_loss import measure_local_baselines, measure_local_loss, measure_local_peers
from local_trainer import measure_local_trainer_loss, measure_local_trainer_speed, print_times_to_plain_loss
from loss import WORKLOADS, measure_curves, measure_loss
from machines import measure_machine_bytes, measure_machine_memory, measure_machine_speed
from memory import measure_memory
from network import Hosts, two_hosts
from overhead import measure_overhead
from plots import plot_loss_against_time, plot_step_against_link
from sharded_model import measure_fsdp2_loss, measure_fsdp2_memory, measure_fsdp2_speed
from speed import (
    measure_fast_link,
    measure_recovery,
    measure_scaling,
    measure_sharding,
    measure_small_gpt,
    measure_speed,
)
from targets import print_targets, print_times_to_loss
from triton_kernels import measure_triton
from watchdog_cost import measure_watchdog


RESULTS = Path(__file__).with_name("results.json")
PLOTS = Path(__file__).resolve().parents[1] / "docs/source/comm_hooks"
TIMED = {
    "speed": measure_speed,
    "sharding": measure_sharding,
    "fast_link": measure_fast_link,
    "casts": measure_casts,
    "all_reduce": measure_all_reduce,
    "lora_step": measure_lora,
    "interfaces": measure_interfaces,
    "codecs": measure_codecs,
    "small_gpt": measure_small_gpt,
    "recovery": measure_recovery,
    "scaling": measure_scaling,
    "overhead": measure_overhead,
    "watchdog": measure_watchdog,
    "machine_bytes": measure_machine_bytes,
    "machine_speed": measure_machine_speed,
    "fsdp2_speed": measure_fsdp2_speed,
    "hsdp": measure_hsdp,
    "sharded_weights": measure_sharded_weights,
    "start_up": measure_start_up,
    "local_steps": measure_local_steps,
    "latency": lambda hosts: measure_latency(),
    "local_peers": measure_local_peers,
    "local_trainer_speed": measure_local_trainer_speed,
}
MEMORY = {
    "memory": measure_memory,
    "machine_memory": measure_machine_memory,
    "fsdp2_memory": measure_fsdp2_memory,
    "one_row": measure_one_row,
}
LOSS: dict[str, Callable[[Hosts], dict]] = {
    **{name: partial(measure_loss, name) for name in WORKLOADS},
    "curves": measure_curves,
    "fsdp2_loss": measure_fsdp2_loss,
    "hsdp_loss": measure_hsdp_loss,
    "local_baselines": measure_local_baselines,
    "local_loss": lambda hosts: measure_local_loss(hosts, json.loads(RESULTS.read_text())["local_baselines"]),
    "local_trainer_loss": measure_local_trainer_loss,
}
# These need neither a network nor root.
WITHOUT_HOSTS = {"triton": measure_triton, "host": measure_host}
SECTIONS: dict[str, Callable[[Hosts], dict]] = {**TIMED, **MEMORY, **LOSS}
# The sections of each target of make.
SUITES = {"benchmark": [*TIMED, *WITHOUT_HOSTS], "benchmark-memory": [*MEMORY], "benchmark-loss": [*LOSS]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*SECTIONS, *WITHOUT_HOSTS]
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(known)}; by default the suite's")
    parser.add_argument("--suite", choices=SUITES, default="benchmark")
    arguments = parser.parse_args()
    names = arguments.sections or SUITES[arguments.suite]
    if unknown := set(names) - set(known):
        parser.error(f"unknown section {', '.join(unknown)}; choose from {', '.join(known)}")
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    start = time.monotonic()
    with ExitStack() as stack:
        hosts = cache(lambda: stack.enter_context(two_hosts()))
        for name in names:
            print(f"Measuring {name}, {(time.monotonic() - start) / 60:.1f} minutes in...", flush=True)
            measured = WITHOUT_HOSTS[name]() if name in WITHOUT_HOSTS else SECTIONS[name](hosts())
            results.update({"torch": torch.__version__, name: measured})
            rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.6g}"))
            lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rounded.items())
            RESULTS.write_text(f"{{\n{lines}\n}}\n")
    if "curves" in names:
        plot_loss_against_time(results["curves"], PLOTS / "loss_against_time.png")
    if "speed" in names:
        plot_step_against_link(results["speed"], PLOTS / "step_against_link.png")
    print_targets(results, names)
    print_times_to_loss(results)
    if {"local_trainer_loss", "local_trainer_speed"} <= results.keys():
        print_times_to_plain_loss(results["local_trainer_loss"], results["local_trainer_speed"])


if __name__ == "__main__":
    main()
