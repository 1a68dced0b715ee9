"""What each rank of `accelerate comm-bench` does: times the built-in transformer, a workload or a script."""

import argparse
import json
import os
import shlex
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from tqdm.auto import tqdm

from ..accelerator import Accelerator
from ..comm_hooks.config.engine_options import WITHIN_NODE
from ..comm_hooks.config.environment import clear_variables, read_environment
from ..comm_hooks.config.settings import merge
from ..comm_hooks.config.table import HOOKS, NO_HOOK
from ..comm_hooks.features.bench import measure, report
from ..comm_hooks.features.bench.link import measure_link
from ..comm_hooks.features.bench.rows import Row
from ..comm_hooks.features.bench.script import comparison
from ..comm_hooks.features.bench.script.runner import ScriptError, ScriptRunner
from ..comm_hooks.features.bench.workload import SIZES, gpt_workload, load_workload
from ..comm_hooks.runtime.topology import Topology
from ..comm_hooks.runtime.torch_internals import default_group
from ..utils import get_cpu_distributed_information, parse_flag_from_env


ALONE = (
    "There is no communication to measure with one process. Pass `--multi_gpu` or `--cpu` with `--num_processes 2`, "
    "or run `accelerate config`."
)
_STEPS, _SECONDS_A_HOOK = 12, 5


def run_rank(args: argparse.Namespace, hooks: list[str] | None) -> None:
    """`hooks` are those that were asked for."""
    cluster = get_cpu_distributed_information()
    if cluster.world_size < 2:
        raise ValueError(ALONE)
    options, _ = merge(read_environment(os.environ)).get("comm_state_option", ({}, ""))
    within_node = options.get(WITHIN_NODE.name, WITHIN_NODE.default)
    asked_for_cpu = "--cpu" in args.launcher_flags or parse_flag_from_env("ACCELERATE_USE_CPU")
    if asked_for_cpu or not torch.accelerator.is_available():
        os.environ["ACCELERATE_USE_CPU"] = "true"
        if not asked_for_cpu and cluster.rank == 0:
            print("No GPU is available to torch here, so this times CPUs. The advice will not hold for GPUs.")
    if args.script:
        _time_script(args, comparison.DEFAULT_HOOKS if hooks is None else hooks, within_node)
    else:
        _time_workload(args, [name for name in HOOKS if name != NO_HOOK.name] if hooks is None else hooks, within_node)


def _time_workload(args: argparse.Namespace, hooks: list[str], within_node: str) -> None:
    # Each row sets its own hook, and all of them are DDP.
    clear_variables(os.environ)
    for strategy in ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG"):
        os.environ.pop(f"ACCELERATE_USE_{strategy}", None)
    sys.path.append(os.getcwd())
    cpu = parse_flag_from_env("ACCELERATE_USE_CPU")
    accelerator = Accelerator(cpu=cpu)
    sizes = {name: getattr(args, name) or default for name, default in SIZES.items()}
    build = load_workload(args.workload) if args.workload else gpt_workload(**sizes)
    link, topology = measure_link(accelerator.device), Topology.discover(default_group(), accelerator.device)
    accelerator.print(report.format_link(str(topology), accelerator.device.type, link))
    rows = []
    cases = [measure.FLOOR, measure.PLAIN, *(measure.hook_case(name, within_node) for name in hooks)]
    for case in (progress := tqdm(cases, unit="hook", disable=not accelerator.is_local_main_process)):
        progress.set_description(case.name)
        # One at a time, since two of the user's models may not fit in memory.
        alone = [measure.Measurement(case, build, lambda fields: Accelerator(cpu=cpu, comm_hook=fields))]
        rows += measure.take_turns(alone, args.steps or _STEPS, _SECONDS_A_HOOK)
        alone.clear()
    if accelerator.is_main_process:
        _publish(args, rows, "plain DDP", workload=args.workload or sizes, link=link, nodes=topology.nodes)
    accelerator.end_training()


def _time_script(args: argparse.Namespace, hooks: list[str], within_node: str) -> None:
    cluster, steps = get_cpu_distributed_information(), args.steps or comparison.DEFAULT_STEPS
    command = ["-m"] * ("--module" in args.launcher_flags or "-m" in args.launcher_flags) + args.script
    # mpirun sets neither, and these are `PartialState`'s defaults.
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    # A store is all that these ranks need, and takes no memory from the script's devices.
    store = dist.PrefixStore("comm_bench", next(dist.rendezvous("env://", cluster.rank, cluster.world_size))[0])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    speaks, failure = cluster.local_rank == 0, None
    if speaks:
        print(comparison.announcement(shlex.join(command), hooks, steps), flush=True)
    with tqdm(unit="run", disable=not speaks) as progress:

        def show(name: str, step: int, done: int, runs: int) -> None:
            text = f"{name}, step {step}" if step else name if done == runs else f"{name}, starting"
            if speaks and (text, done) != (progress.desc, progress.n):
                progress.desc, progress.n, progress.total = text, done, runs
                progress.refresh()

        try:
            runner = ScriptRunner(command, store, cluster.rank, cluster.world_size)
            rows, setup = comparison.compare_hooks(runner, hooks, within_node, steps, show)
        except ScriptError as error:
            failure = error
    # The first machine holds the store, and must be the last to need it.
    store.set(f"left {cluster.rank}", "")
    if cluster.rank == 0:
        store.wait([f"left {rank}" for rank in range(cluster.world_size)])
    if failure and speaks:
        raise failure
    if not failure and cluster.rank == 0:
        print(report.format_link(setup["machines"], setup["device"], setup["link"]))
        plain = "plain FSDP2" if setup["is_fsdp2"] else "plain DDP"
        _publish(args, rows, plain, workload=shlex.join(command), link=setup["link"], nodes=setup["nodes"])


def _publish(args: argparse.Namespace, rows: list[Row], plain: str, **setup: object) -> None:
    report.add_ratios(rows)
    hook = report.recommend(rows)
    print(f"\n{report.format_table(rows, plain)}\n\n{report.format_advice(rows, hook, plain)}")
    if args.json:
        findings = {"world_size": get_cpu_distributed_information().world_size, **setup, "results": rows}
        Path(args.json).write_text(json.dumps({**findings, "recommendation": hook}, indent=2) + "\n")
    if args.plot:
        report.plot(rows, args.plot, plain)
