"""The work of each rank of `accelerate comm-bench`: to run the script in a child process, and report the timings."""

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


ONLY_ONE_PROCESS = (
    "There is no communication to measure with one process. Pass `--multi_gpu` or `--cpu` with `--num_processes 2`, "
    "or run `accelerate config`."
)


def _make_plan(args: argparse.Namespace, hooks: list[str] | None) -> Plan:
    """
    Returns the `Plan` that tells `comm-bench` which communication hooks to time, and for how long. `hooks` is `None`
    to time all built-in hooks, except for `auto` if the user gave a script.

    This also removes the user's hook settings from `os.environ`, because the benchmark sets each hook itself. Only
    `bucket_cap_mb` and the settings that need DDP, such as `shard_optimizer` and `sync_every`, stay for the script to
    inherit. The option `within_node`, which says how gradients travel inside one machine, is passed on in the `Plan`.
    """
    given = {name: value for name, (value, _) in merge(read_environment(os.environ)).items()}
    kept = ["bucket_cap_mb", *(name for name, field in FEATURE_FIELDS.items() if field.needs_ddp)]
    write_environment({ENVIRONMENT: {name: given[name] for name in kept if name in given}}, os.environ)
    within_node = given.get("comm_state_option", {}).get(WITHIN_NODE.name, WITHIN_NODE.default)
    if hooks is None:
        # `auto` takes some 30 steps to choose among hooks that are timed anyway, and a script's steps may be long.
        hooks = [name for name in HOOKS if name != NO_HOOK.name and not (name == "auto" and args.script)]
    steps, seconds = (6, 20) if args.script else (12, 5)
    return Plan(hooks, within_node, args.steps or steps, seconds)


def _script_command(args: argparse.Namespace) -> tuple[list[str], object]:
    """
    Returns (the words that follow `python` to start the script that `comm-bench` times, a description for messages and
    `--json`). The description is the script's command line, the value of `--workload`, or a dict of the built-in
    model's sizes.

    If the user gave no script, the script is `workload.py`, which trains the built-in model or that of `--workload`
    under DDP. The variables that turn on FSDP, DeepSpeed and the like are then removed from `os.environ`.
    """
    if args.script:
        is_module = "--module" in args.launcher_flags or "-m" in args.launcher_flags
        command = ["-m", *args.script] if is_module else list(args.script)
        return command, shlex.join(command)
    # The config file's sharding is meant for the user's script. A workload is always timed under DDP.
    for strategy in ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG"):
        os.environ.pop(f"ACCELERATE_USE_{strategy}", None)
    chosen = args.workload or {name: getattr(args, name) or default for name, default in workload.SIZES.items()}
    return ["-m", workload.__name__, json.dumps(chosen)], chosen


def run_rank(args: argparse.Namespace, hooks: list[str] | None) -> None:
    """
    Runs `accelerate comm-bench` on this rank: times a training step under each communication hook in a child process,
    and blocks until all ranks have their timings. Rank 0 then prints the results.

    `hooks` holds the names from `--hooks`, or is `None` for the default set. If the script cannot be timed, only the
    first rank of each machine raises the `ValueError`, so that the message appears once on each machine.
    """
    cluster = get_cpu_distributed_information()
    rank, size, is_local_main = cluster.rank, cluster.world_size, cluster.local_rank == 0
    if size < 2:
        raise ValueError(ONLY_ONE_PROCESS)
    asked_for_cpu = "--cpu" in args.launcher_flags or parse_flag_from_env("ACCELERATE_USE_CPU")
    if asked_for_cpu or not torch.accelerator.is_available():
        os.environ["ACCELERATE_USE_CPU"] = "true"
        if not asked_for_cpu and rank == 0:
            print("No GPU is available to torch here, so this times CPUs. The advice will not hold for GPUs.")
    plan, (command, description) = _make_plan(args, hooks), _script_command(args)
    # mpirun sets neither variable. These values are the defaults of `PartialState`.
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    # These processes only need a store. A process group would take GPU memory away from the script.
    store = dist.PrefixStore("comm_bench", next(dist.rendezvous("env://", rank, size))[0])
    choose_gloo_interface(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The built-in transformer runs none of the user's code, so it needs no sandbox.
    is_confined = bool(args.script or args.workload) and not args.allow_writes
    if is_local_main and args.script:
        writes = "What it writes goes to a scratch folder." if is_confined else "It may change your files."
        print(f"Starting `{description}`, to replay its first step. {writes}", flush=True)
    results, failure = {}, None
    with tqdm(desc="starting", unit="row", disable=not is_local_main) as progress:

        def show(name: str, done: int, total: int) -> None:
            if is_local_main and (name, done) != (progress.desc, progress.n):
                progress.desc, progress.n, progress.total = name, done, total
                progress.refresh()

        try:
            results = run_script(command, plan, store, rank, size, show, is_confined)
            show("done", len(results["rows"]), len(results["rows"]))
        except ValueError as error:
            failure = error
    # The store's server runs on rank 0's machine, so rank 0 must stay until no other rank needs the store.
    store.set(f"left {rank}", "")
    if rank == 0:
        store.wait([f"left {each}" for each in range(size)])
    if failure and is_local_main:
        raise failure
    if results and rank == 0:
        _print_and_save(args, results, {"world_size": size, "workload": description})


def _print_and_save(args: argparse.Namespace, results: dict, json_content: dict) -> None:
    """
    Prints `comm-bench`'s table of timings and its recommended hook, and writes the files of `--json` and `--plot` if
    those flags were given. Only rank 0 calls this.

    `results` holds the timings, and facts about the network and the script, from `Comparison.run`. `json_content`
    holds the first entries of the JSON file.
    """
    rows, plain, link = results["rows"], results["plain"], results["link"]
    table.add_ratios(rows)
    hook, advice = recommend(table.candidates_of(rows), plain, results["tolerates_noise"], results["period"])
    rate, latency = link["mbit_per_s"], link["latency_ms"]
    print(f"{results['machines']}. Link: {rate:,.0f} Mbit/s, {latency:.2f} ms for a small all-reduce.")
    local_steps_note = ""
    if results["period"] > 1:
        local_steps_note = "\nEach hook's row is that of local steps. Steps that average gradients too take longer."
    print(f"\n{table.format_table(rows, plain)}{local_steps_note}\n\n{advice}")
    # Local steps are suggested only if a step still mostly waits for the network under `int4`.
    int4_rows = (row for row in rows if row["hook"] == "int4" and "over_floor" in row)
    int4_waits = any(still_waits(row["over_floor"], row["speedup"]) for row in int4_rows)
    if int4_waits and results["could_step_locally"] and results["tolerates_noise"]:
        print(LOCAL_STEPS)
    if results["sets_hook"]:
        print("The script sets its own hook in Python, which beats any flag. Change or remove it there.")
    if args.json:
        json_content |= {"link": link, "nodes": results["nodes"], "results": rows, "recommendation": hook}
        Path(args.json).write_text(json.dumps(json_content, indent=2) + "\n")
    if args.plot:
        table.plot(rows, args.plot, plain)
