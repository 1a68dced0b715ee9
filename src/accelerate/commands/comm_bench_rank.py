"""What each rank of `accelerate comm-bench` does: has the user's script or the built-in one timed, and reports."""

import argparse
import json
import os
import shlex
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from tqdm.auto import tqdm

from ..comm_hooks.config.environment import read_environment, write_environment
from ..comm_hooks.config.settings import ENVIRONMENT, merge
from ..comm_hooks.config.table import FEATURE_FIELDS, HOOKS, NO_HOOK, WITHIN_NODE
from ..comm_hooks.features.bench import table, workload
from ..comm_hooks.features.bench.rows import Plan
from ..comm_hooks.features.bench.runner import run_script
from ..comm_hooks.features.report.advice import LOCAL_STEPS, recommend, still_waits
from ..comm_hooks.features.watchdog.interface import choose_gloo_interface
from ..utils import get_cpu_distributed_information, parse_flag_from_env


ALONE = (
    "There is no communication to measure with one process. Pass `--multi_gpu` or `--cpu` with `--num_processes 2`, "
    "or run `accelerate config`."
)


def _plan(args: argparse.Namespace, hooks: list[str] | None) -> Plan:
    """Also takes from the environment the settings that each row makes for itself."""
    given = {name: value for name, (value, _) in merge(read_environment(os.environ)).items()}
    kept = ["bucket_cap_mb", *(name for name, field in FEATURE_FIELDS.items() if field.needs_ddp)]
    write_environment({ENVIRONMENT: {name: given[name] for name in kept if name in given}}, os.environ)
    within_node = given.get("comm_state_option", {}).get(WITHIN_NODE.name, WITHIN_NODE.default)
    if hooks is None:
        # `auto` needs some 30 steps to choose among the other rows, and a script's steps may be long.
        hooks = [name for name in HOOKS if name != NO_HOOK.name and not (name == "auto" and args.script)]
    steps, seconds = (6, 20) if args.script else (12, 5)
    return Plan(hooks, within_node, args.steps or steps, seconds)


def _command(args: argparse.Namespace) -> tuple[list[str], object]:
    """What follows `python`, and what the JSON file calls it."""
    if args.script:
        command = ["-m"] * ("--module" in args.launcher_flags or "-m" in args.launcher_flags) + args.script
        return command, shlex.join(command)
    # The config file's way of sharding is meant for the user's own model.
    for strategy in ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG"):
        os.environ.pop(f"ACCELERATE_USE_{strategy}", None)
    chosen = args.workload or {name: getattr(args, name) or default for name, default in workload.SIZES.items()}
    return ["-m", workload.__name__, json.dumps(chosen)], chosen


def run_rank(args: argparse.Namespace, hooks: list[str] | None) -> None:
    """`hooks` are those that were asked for."""
    cluster = get_cpu_distributed_information()
    rank, size, speaks = cluster.rank, cluster.world_size, cluster.local_rank == 0
    if size < 2:
        raise ValueError(ALONE)
    asked_for_cpu = "--cpu" in args.launcher_flags or parse_flag_from_env("ACCELERATE_USE_CPU")
    if asked_for_cpu or not torch.accelerator.is_available():
        os.environ["ACCELERATE_USE_CPU"] = "true"
        if not asked_for_cpu and rank == 0:
            print("No GPU is available to torch here, so this times CPUs. The advice will not hold for GPUs.")
    plan, (command, description) = _plan(args, hooks), _command(args)
    # mpirun sets neither, and these are `PartialState`'s defaults.
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    # A store is all that these ranks need, and takes no memory from the script's devices.
    store = dist.PrefixStore("comm_bench", next(dist.rendezvous("env://", rank, size))[0])
    choose_gloo_interface(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The built-in transformer runs none of the user's code, so it needs nothing of the kernel.
    is_confined = bool(args.script or args.workload) and not args.allow_writes
    if speaks and args.script:
        writes = "What it writes goes to a scratch folder." if is_confined else "It may change your files."
        print(f"Starting `{description}`, to replay its first step. {writes}", flush=True)
    results, failure = {}, None
    with tqdm(desc="starting", unit="row", disable=not speaks) as progress:

        def show(name: str, done: int, total: int) -> None:
            if speaks and (name, done) != (progress.desc, progress.n):
                progress.desc, progress.n, progress.total = name, done, total
                progress.refresh()

        try:
            results = run_script(command, plan, store, rank, size, show, is_confined)
            show("done", len(results["rows"]), len(results["rows"]))
        except ValueError as error:
            failure = error
    # The first machine holds the store, and must be the last to need it.
    store.set(f"left {rank}", "")
    if rank == 0:
        store.wait([f"left {each}" for each in range(size)])
    if failure and speaks:
        raise failure
    if results and rank == 0:
        _publish(args, results, {"world_size": size, "workload": description})


def _publish(args: argparse.Namespace, results: dict, findings: dict) -> None:
    rows, plain, link = results["rows"], results["plain"], results["link"]
    table.add_ratios(rows)
    hook, advice = recommend(table.candidates_of(rows), plain, results["tolerates_noise"], results["period"])
    rate, latency = link["mbit_per_s"], link["latency_ms"]
    print(f"{results['machines']}. Link: {rate:,.0f} Mbit/s, {latency:.2f} ms for a small all-reduce.")
    local = "\nEach hook's row is that of local steps. Steps that average gradients too take longer."
    local = local if results["period"] > 1 else ""
    print(f"\n{table.format_table(rows, plain)}{local}\n\n{advice}")
    timed = (row for row in rows if row["hook"] == "int4" and "over_floor" in row)
    int4_waits = any(still_waits(row["over_floor"], row["speedup"]) for row in timed)
    if int4_waits and results["could_step_locally"] and results["tolerates_noise"]:
        print(LOCAL_STEPS)
    if results["sets_hook"]:
        print("The script sets its own hook in Python, which beats any flag. Change or remove it there.")
    if args.json:
        findings |= {"link": link, "nodes": results["nodes"], "results": rows, "recommendation": hook}
        Path(args.json).write_text(json.dumps(findings, indent=2) + "\n")
    if args.plot:
        table.plot(rows, args.plot, plain)
