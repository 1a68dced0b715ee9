"""`accelerate comm-bench`: which hook should I use on these machines?"""

import argparse
import copy
import importlib.util
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from ..accelerator import Accelerator
from ..comm_hooks.bench.workload import HEAD_WIDTH, SIZES, gpt_workload, load_workload
from ..comm_hooks.config.environment import clear_variables, read_environment
from ..comm_hooks.config.parsing import parse_hook
from ..comm_hooks.config.settings import merge
from ..comm_hooks.config.table import HOOKS, NO_HOOK, WITHIN_NODE
from ..comm_hooks.config.values import named, number
from ..utils import parse_flag_from_env, patch_environment, tqdm
from .launch import _validate_launch_command, launch_command, launch_command_parser
from .launch_cpu import has_outer_launcher


_DESCRIPTION = (
    "Times plain DDP and each communication hook on your machines, and recommends one. Any other flag goes to "
    "`accelerate launch`, as in `accelerate comm-bench --cpu --num_processes 2`."
)
_ALONE = (
    "There is no communication to measure with one process. Pass `--multi_gpu` or `--cpu` with `--num_processes 2`, "
    "or run `accelerate config`."
)
_IS_RANK = "ACCELERATE_COMM_BENCH_RANK"
_SECONDS_A_HOOK = 5
_OWN_FLAGS = ("hooks", "workload", "steps", "json", "plot", *SIZES)


def comm_bench_command_parser(subparsers: argparse._SubParsersAction | None = None) -> argparse.ArgumentParser:
    settings: dict = {"description": _DESCRIPTION, "allow_abbrev": False}
    parser = subparsers.add_parser("comm-bench", **settings) if subparsers else argparse.ArgumentParser(**settings)
    parser.add_argument("--hooks", help="The hooks to time, separated by commas. Defaults to all the built-in ones.")
    parser.add_argument(
        "--workload",
        help="Your own workload, as package.module:function. It takes a device and returns (model, optimizer, "
        "compute_loss), where compute_loss(model) gives one batch's loss.",
    )
    for name, default in SIZES.items():
        parser.add_argument(f"--{name}", type=int, help=f"Of the built-in transformer. Defaults to {default}.")
    parser.add_argument("--steps", type=int, default=12, help="The most steps to time for each hook. Defaults to 12.")
    parser.add_argument("--json", help="A file to write the results to.")
    parser.add_argument("--plot", help="An image file to draw the results in. Needs matplotlib.")
    parser.set_defaults(func=comm_bench_command)
    vars(parser)["parse_known_args"] = partial(_keep_launcher_flags, parser.parse_known_args)
    return parser


def _keep_launcher_flags(
    parse: Callable, args: Sequence[str] | None = None, namespace: argparse.Namespace | None = None
) -> tuple[argparse.Namespace, list]:
    parsed, unknown = parse(args, namespace)
    parsed.launcher_flags = unknown
    return parsed, []


def _hooks(args: argparse.Namespace) -> list[str]:
    names = [str(parse_hook(name)) for name in args.hooks.split(",")] if args.hooks else HOOKS
    return [name for name in dict.fromkeys(names) if name != NO_HOOK.name]


def _check(args: argparse.Namespace) -> None:
    _hooks(args)
    for name in ("steps", *SIZES):
        if getattr(args, name) is not None:
            named(f"--{name}", number(1, whole=True), getattr(args, name))
            if args.workload and name in SIZES:
                raise ValueError(f"`--{name}` sizes the built-in transformer, so it cannot go with `--workload`.")
    if args.width and args.width % HEAD_WIDTH:
        raise ValueError(f"`--width` must be a multiple of {HEAD_WIDTH}, the width of a head, not {args.width}.")
    for path in map(Path, filter(None, (args.json, args.plot))):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise ValueError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")
    if args.plot:
        if importlib.util.find_spec("matplotlib") is None:
            raise ValueError("`--plot` needs matplotlib. Run `pip install matplotlib`, or leave the flag out.")
        from matplotlib.backend_bases import FigureCanvasBase

        if Path(args.plot).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            raise ValueError(f"matplotlib cannot draw {args.plot}. End its name in .png, .svg or .pdf.")


def _process_count(launch: argparse.Namespace) -> int:
    # The launch itself will give the same warnings.
    logging.disable(logging.WARNING)
    try:
        return _validate_launch_command(copy.deepcopy(launch))[0].num_processes
    finally:
        logging.disable(logging.NOTSET)


def _launch(args: argparse.Namespace) -> None:
    own = [f"--{name}={getattr(args, name)}" for name in _OWN_FLAGS if getattr(args, name) is not None]
    words = [*args.launcher_flags, "--module", "accelerate.commands.comm_bench", *own]
    launch = launch_command_parser().parse_args(words)
    if launch.training_script_args != own:
        raise ValueError(f"It runs no script, so it cannot use {launch.training_script!r}. See `--workload`.")
    if _process_count(launch) < 2:
        raise ValueError(_ALONE)
    # Without it, a rank that a launcher failed to mark as one would launch ranks of its own.
    with patch_environment(**{_IS_RANK: "1"}):
        launch_command(launch)


def _run_rank(args: argparse.Namespace) -> None:
    from ..comm_hooks.bench import measure, report
    from ..comm_hooks.runtime.topology import Topology
    from ..comm_hooks.runtime.torch_internals import default_group

    options, _ = merge(read_environment(os.environ)).get("comm_state_option", ({}, ""))
    within_node = options.get(WITHIN_NODE.name, WITHIN_NODE.default)
    # Each row sets its own hook, and all of them are DDP.
    clear_variables(os.environ)
    for strategy in ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG"):
        os.environ.pop(f"ACCELERATE_USE_{strategy}", None)
    sys.path.append(os.getcwd())
    asked_for_cpu = "--cpu" in args.launcher_flags or parse_flag_from_env("ACCELERATE_USE_CPU")
    cpu = asked_for_cpu or not torch.accelerator.is_available()
    accelerator = Accelerator(cpu=cpu)
    if accelerator.num_processes < 2:
        raise ValueError(_ALONE)
    if cpu and not asked_for_cpu:
        accelerator.print("No GPU is available to torch here, so this times CPUs. The advice will not hold for GPUs.")
    sizes = {name: getattr(args, name) or default for name, default in SIZES.items()}
    build = load_workload(args.workload) if args.workload else gpt_workload(**sizes)
    link = measure.measure_link(accelerator.device)
    topology = Topology.discover(default_group(), accelerator.device)
    accelerator.print(
        f"{topology} on {accelerator.device.type}. Link: {link['mbit_per_s']:,.0f} Mbit/s, "
        f"{link['latency_ms']:.2f} ms for a small all-reduce."
    )
    rows = []
    cases = [measure.FLOOR, measure.PLAIN, *(measure.hook_case(name, within_node) for name in _hooks(args))]
    for case in (progress := tqdm(cases, unit="hook")):
        progress.set_description(case.name)
        # One at a time, since two of the user's models may not fit in memory.
        alone = [measure.Measurement(case, build, lambda fields: Accelerator(cpu=cpu, comm_hook=fields))]
        rows += measure.take_turns(alone, args.steps, _SECONDS_A_HOOK)
        alone.clear()
    report.add_ratios(rows)
    hook = report.recommend(rows)
    accelerator.print(f"\n{report.format_table(rows)}\n\n{report.format_advice(rows, hook)}")
    if accelerator.is_main_process and args.json:
        setup = {"world_size": accelerator.num_processes, "workload": args.workload or sizes, "link": link}
        findings = {"nodes": topology.nodes, "results": rows, "recommendation": hook}
        Path(args.json).write_text(json.dumps({**setup, **findings}, indent=2) + "\n")
    if accelerator.is_main_process and args.plot:
        report.plot(rows, args.plot)
    accelerator.end_training()


def comm_bench_command(args: argparse.Namespace) -> None:
    try:
        _check(args)
        (_run_rank if has_outer_launcher() or _IS_RANK in os.environ else _launch)(args)
    except ValueError as error:
        sys.exit(f"accelerate comm-bench: {error}")


if __name__ == "__main__":
    comm_bench_command(comm_bench_command_parser().parse_args())
