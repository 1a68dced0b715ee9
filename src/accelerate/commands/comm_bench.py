"""
The command `accelerate comm-bench`, which times the communication hooks on the user's machines and recommends one.

This module checks the flags, and then has `accelerate launch` start this same module on every rank. Each rank
continues in `comm_bench_rank.py`. `comm_hooks/features/bench/__init__.py` describes the whole run.
"""

import argparse
import copy
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ..comm_hooks.config.parsing import parse_hook
from ..comm_hooks.config.table import NO_HOOK
from ..comm_hooks.features.bench.workload import HEAD_WIDTH, SIZES
from ..utils import patch_environment
from ..utils.value_parsers import named, number
from .launch import _validate_launch_command, launch_command, launch_command_parser
from .launch_cpu import has_outer_launcher


_DESCRIPTION = (
    "Times plain DDP and each communication hook on your machines, and recommends one. Any other flag goes to "
    "`accelerate launch`. If a script and its arguments follow, that is what is timed, and otherwise a built-in "
    "transformer: `accelerate comm-bench --cpu --num_processes 2 train.py --epochs 3`."
)
_IS_RANK_VARIABLE = "ACCELERATE_COMM_BENCH_RANK"
_OWN_FLAGS = ("hooks", "workload", "steps", "json", "plot", *SIZES)


def comm_bench_command_parser(subparsers: argparse._SubParsersAction | None = None) -> argparse.ArgumentParser:
    """
    Returns the parser of `accelerate comm-bench`, as a subcommand of `subparsers` if that is given.

    Besides the command's own flags, the parsed arguments have `launcher_flags`, which holds the flags for
    `accelerate launch`, and `script`, which holds the script and its arguments. Either list may be empty.
    """
    settings: dict = {"description": _DESCRIPTION, "allow_abbrev": False}
    parser = subparsers.add_parser("comm-bench", **settings) if subparsers else argparse.ArgumentParser(**settings)
    parser.add_argument("--hooks", help="The hooks to time, separated by commas. Defaults to the built-in ones.")
    parser.add_argument(
        "--workload",
        help="Your own workload, as package.module:function. It takes a device and returns (model, optimizer, "
        "compute_loss), where compute_loss(model) gives one batch's loss.",
    )
    for name, default in SIZES.items():
        parser.add_argument(
            f"--{name}",
            type=int,
            help=f"The {name.replace('_', ' ')} of the built-in transformer. Defaults to {default}.",
        )
    parser.add_argument(
        "--steps", type=int, help="The most steps to time for each hook. Defaults to 12, or to 6 with a script."
    )
    parser.add_argument("--json", help="A file to write the results to.")
    parser.add_argument("--plot", help="An image file to draw the results in. Needs matplotlib.")
    parser.add_argument(
        "--allow_writes",
        action="store_true",
        help="Lets the script change your files as `accelerate launch` would, until its first step. By default the "
        "kernel prevents that, and a script is refused where the kernel cannot.",
    )
    parser.set_defaults(func=comm_bench_command)
    # argparse rejects flags that it does not know, but here they belong to `accelerate launch` or to the script.
    vars(parser)["parse_known_args"] = partial(_keep_launcher_flags, parser.parse_known_args)
    return parser


def _script_start(words: list[str]) -> int:
    """
    Returns the index of the training script's name in `words`, the arguments of `comm-bench`, or `len(words)` if there
    is no script.

    This uses the parser of `accelerate launch`, because only that parser knows which launcher flags take a value.
    """
    parser = launch_command_parser()
    # The launcher's parser requires a script. The second placeholder is for a last flag that consumes the first.
    placeholders = ["no script", "no script"]
    for name in _OWN_FLAGS:
        parser.add_argument(f"--{name}")
    parser.add_argument("--allow_writes", action="store_true")
    without_help = [word for word in words if word not in ("-h", "--help")]
    script = parser.parse_known_args(without_help + placeholders)[0].training_script
    # Compare by identity, because the value of an earlier flag may be spelled like the script's name.
    return next((index for index, word in enumerate(words) if word is script), len(words))


def _keep_launcher_flags(
    parse: Callable, args: Sequence[str] | None = None, namespace: argparse.Namespace | None = None
) -> tuple[argparse.Namespace, list]:
    """
    Stands in for `parse_known_args` of the `comm-bench` parser, of which `parse` is the original. Returns the parsed
    arguments and an empty list, so that argparse rejects no word as unknown.

    Unknown flags before the training script's name are meant for `accelerate launch`, and are stored in the parsed
    arguments as `launcher_flags`. The script and all later words are stored as `script`.
    """
    words = list(sys.argv[1:] if args is None else args)
    start = _script_start(words)
    parsed, unknown = parse(words[:start], namespace)
    parsed.launcher_flags, parsed.script = unknown, words[start:]
    return parsed, []


def _requested_hooks(args: argparse.Namespace) -> list[str] | None:
    """
    Returns the communication hooks that `comm-bench --hooks` names, without duplicates, or `None` if the flag was not
    given.

    "no" is dropped, because training without a hook is always timed. Raises `ValueError` for a name that is not a
    hook's.
    """
    if not args.hooks:
        return None
    names = [str(parse_hook(name)) for name in args.hooks.split(",")]
    return [name for name in dict.fromkeys(names) if name != NO_HOOK.name]


def _check_flags(args: argparse.Namespace) -> None:
    """
    Raises `ValueError` if the flags of `comm-bench` itself are invalid or conflict, or if the file for `--json` or
    `--plot` cannot be written. Flags that are passed on to `accelerate launch` are not checked.
    """
    _requested_hooks(args)
    for name in ("steps", *SIZES):
        if getattr(args, name) is not None:
            named(f"--{name}", number(1, whole=True), getattr(args, name))
    for name in ("workload", *SIZES):
        if getattr(args, name) is not None and args.script:
            raise ValueError(f"`--{name}` cannot go with a script. If it is the script's, put it after the script.")
        if getattr(args, name) is not None and args.workload and name in SIZES:
            raise ValueError(f"`--{name}` sizes the built-in transformer, so it cannot go with `--workload`.")
    if args.allow_writes and not (args.script or args.workload):
        raise ValueError("`--allow_writes` needs a script or `--workload`. The built-in transformer writes no file.")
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


def _with_config_defaults(launch: argparse.Namespace) -> argparse.Namespace:
    """
    Returns a copy of `launch`, the parsed arguments of `accelerate launch`, with the missing values filled in from
    accelerate's config file as that command does it.
    """
    # The real launch will print the same warnings, so they are silenced here.
    logging.disable(logging.WARNING)
    try:
        return _validate_launch_command(copy.deepcopy(launch))[0]
    finally:
        logging.disable(logging.NOTSET)


def _check_script(launch: argparse.Namespace) -> None:
    """
    Raises `ValueError` if `comm-bench` cannot time the script in `launch`, the parsed arguments of `accelerate
    launch`.

    That is so if the script's file does not exist, and under `--no_python`, DeepSpeed, Megatron-LM or a TPU.
    """
    if launch.no_python:
        raise ValueError("It times a script from inside, so it needs a Python one. Leave out `--no_python`.")
    if not (launch.module or os.path.exists(launch.training_script)):
        raise ValueError(f"There is no script {launch.training_script!r}. For a module, put `--module` before it.")
    if launch.use_deepspeed or launch.use_megatron_lm or launch.tpu:
        raise ValueError("It times scripts under DDP and FSDP2, not under DeepSpeed, Megatron-LM or on a TPU.")


def _launch_ranks(args: argparse.Namespace) -> None:
    """
    Has `accelerate launch` start `comm-bench` on each rank with the same flags, and waits for the ranks to end.

    Raises `ValueError` if there would be fewer than two processes, if the script cannot be timed, or if a rank fails.
    """
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from .comm_bench_rank import ONLY_ONE_PROCESS

    launch = launch_command_parser().parse_args([*args.launcher_flags, *(args.script or ["no script"])])
    resolved = _with_config_defaults(launch)
    if args.script:
        _check_script(resolved)
    if resolved.num_processes < 2:
        raise ValueError(ONLY_ONE_PROCESS)
    own_flags = [f"--{name}={getattr(args, name)}" for name in _OWN_FLAGS if getattr(args, name) is not None]
    switches = {"--allow_writes": args.allow_writes, "--module": launch.module}
    launch.training_script_args = [*own_flags, *(flag for flag, is_on in switches.items() if is_on), *args.script]
    launch.module, launch.training_script = True, "accelerate.commands.comm_bench"
    try:
        # Without this variable, a process to which the launcher gave no rank variables would launch ranks again.
        with patch_environment(**{_IS_RANK_VARIABLE: "1"}):
            launch_command(launch)
    except ChildFailedError:
        raise ValueError("It has stopped, for the reason above.") from None
    except SignalException as stop:
        sys.exit(128 + stop.sigval)


def comm_bench_command(args: argparse.Namespace) -> None:
    """
    Runs `accelerate comm-bench`. A `ValueError` ends the process with its message and no traceback.

    In the process that the user has started, this launches the ranks. In a process that is a rank already, whether
    from that launch, torchrun or mpirun, this runs the benchmark.
    """
    from .comm_bench_rank import run_rank

    try:
        _check_flags(args)
        if has_outer_launcher() or _IS_RANK_VARIABLE in os.environ:
            run_rank(args, _requested_hooks(args))
        else:
            _launch_ranks(args)
    except ValueError as error:
        sys.exit(f"accelerate comm-bench: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    comm_bench_command(comm_bench_command_parser().parse_args())
