"""
Defines the `--ddp_*` flags of `accelerate launch`, which set the communication hook and related settings.

The flags and the config file's `ddp_config` section are passed to the ranks in environment variables.
"""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ..comm_hooks.config.environment import clear_variables, read_environment, write_environment
from ..comm_hooks.config.parsing import FIELDS, parse_config_section, parse_fields
from ..comm_hooks.config.settings import CONFIG_FILE, ENVIRONMENT, FLAG, Layers, Settings
from ..utils.value_parsers import is_boolean
from .config.config_args import BaseConfig
from .config.reading import read_config_file
from .launch_cpu import has_outer_launcher


logger = logging.getLogger(__name__)
_BOOLEAN_FIELDS = [name for name, field in FIELDS.items() if isinstance(field.default, bool)]
# The prefixes of the environment variables that the launcher sets for CPU ranks, and that mpirun must pass on.
_SHARED_VARIABLES = ("ACCELERATE_", "MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS", "KMP_AFFINITY", "KMP_BLOCKTIME")
_NODE_VARIABLE = "ACCELERATE_DDP_NODE"
_OPEN_MPI_LIST = "OMPI_MCA_mca_base_env_list"


def add_ddp_arguments(parser: argparse.ArgumentParser) -> None:
    """
    Adds a flag for each communication setting, such as `--ddp_comm_hook`, to the parser of `accelerate launch`.

    It also wraps the parser's `parse_known_args`, so that a boolean `--ddp_*` flag may be given without a value.
    """
    group = parser.add_argument_group("DDP Arguments", "Arguments for how DDP and FSDP2 exchange gradients.")
    for name, field in FIELDS.items():
        note = " May be followed by true or false." if name in _BOOLEAN_FIELDS else ""
        group.add_argument(f"--ddp_{name}", default=None, help=f"{field.help}.{note}")
    vars(parser)["parse_known_args"] = partial(_parse_with_bare_flag, parser.parse_known_args)


def _parse_with_bare_flag(
    parse: Callable, args: Sequence[str] | None = None, namespace: argparse.Namespace | None = None
) -> tuple[argparse.Namespace, list[str]]:
    """
    Calls `parse`, the parser's `parse_known_args`, after adding `=true` to each boolean `--ddp_*` flag that has no
    value. Returns what `parse` does: the parsed arguments and the unknown ones.

    argparse's own optional values (`nargs="?"`) will not do: in `--ddp_shard_optimizer train.py`, argparse would take
    the script's name as the flag's value.
    """
    given = list(sys.argv[1:] if args is None else args)
    flags = [f"__ddp_{name}" for name in _BOOLEAN_FIELDS]
    completed = [
        f"{word}=true" if word.replace("-", "_") in flags and not is_boolean(following) else word
        for word, following in zip(given, [*given[1:], ""])
    ]
    parsed, unknown = parse(completed, namespace)
    if completed != given and (count := len(getattr(parsed, "training_script_args", None) or ())):
        # The script's own arguments must reach it unchanged, even if one is spelled like a flag of the launcher.
        parsed.training_script_args = given[-count:]
    return parsed, unknown


def launch_layers(args: argparse.Namespace) -> Layers:
    """
    Parses the communication settings in the launch flags, the environment variables and the config file.

    Returns them unmerged, as `{source: {setting name: value}}`. A source is the place where a value was set, such as
    "a launch flag". The config file's settings are read from `args.ddp_config`. Raises `ValueError` for an invalid
    value, unless a source of higher precedence overrides it.
    """
    flags = parse_fields({name: getattr(args, f"ddp_{name}", None) for name in FIELDS}, lambda name: f"--ddp_{name}")
    layers = read_environment(os.environ, above=flags)
    above = {**layers.get(ENVIRONMENT, {}), **layers.get(FLAG, {}), **flags}
    given = {FLAG: flags, CONFIG_FILE: parse_config_section(getattr(args, "ddp_config", None), above)}
    # The environment may hold the flags or config file of an outer `accelerate launch`. They keep that source, unless
    # this launch has settings from the same kind of source, which then replace them.
    return {**layers, **{source: fields for source, fields in given.items() if fields}}


def check_ddp_arguments(args: argparse.Namespace, defaults: BaseConfig | None, default_config_file: str) -> None:
    """
    Validates the communication settings before any process starts, and copies the config file's `ddp_config` section
    to `args.ddp_config`.

    Raises for an invalid value, for a setting that needs DDP, such as `shard_optimizer`, when FSDP, DeepSpeed or
    Megatron-LM is chosen, and for a setting in a job with fewer processes than machines. Warns if the settings cannot
    take effect on a TPU or SageMaker, or if no hook is set and `--cpu` skips a default config file that has a
    `ddp_config` section.

    Args:
        defaults: The config file's settings, or `None` if no file is used.
        default_config_file: The path of the default config file.
    """
    args.ddp_config = getattr(defaults, "ddp_config", None)
    settings = Settings.from_layers(launch_layers(args))
    on_gpus = {"DeepSpeed": args.use_deepspeed, "Megatron-LM": args.use_megatron_lm}
    others = {"FSDP": args.use_fsdp, **({} if args.cpu else on_gpus)}
    in_use = [name for name, used in others.items() if used]
    if in_use and settings.needs_ddp:
        field, other = settings.needs_ddp[0], in_use[0]
        raise ValueError(f"`ddp_{field}` works with DDP only, and {other} shards by itself. Turn one off.")
    on_sagemaker = defaults is not None and defaults.compute_environment == "AMAZON_SAGEMAKER"
    if (on_sagemaker or args.tpu) and (settings.has_hook or settings.fields):
        logger.warning("The `ddp_*` settings have no effect on a TPU, and are not passed on to SageMaker.")
    elif settings.has_hook or settings.fields:
        _require_a_process_on_each_machine(args)
    if defaults is None and not settings.has_hook and _has_ddp_config(default_config_file):
        logger.warning(
            f"`--cpu` skips the default config file, and so its `ddp_config` and the hook there. To use it, pass "
            f"`--config_file {default_config_file}` or `--ddp_comm_hook`."
        )


def _require_a_process_on_each_machine(args: argparse.Namespace) -> None:
    """
    Raises `ValueError` if the launch asks for fewer processes than machines. On CPUs, each machine would then train
    alone.

    Nothing is checked if mpirun, DeepSpeed or another launcher decides how many processes start.
    """
    is_started_by_another = args.mpirun_hostfile is not None or args.use_deepspeed or has_outer_launcher()
    if not is_started_by_another and (args.num_processes or 1) < (args.num_machines or 1):
        raise ValueError(
            f"`num_processes` ({args.num_processes}) is the total over all machines, so it must be at least "
            f"`num_machines` ({args.num_machines}). Raise it, or pass `--num_machines 1` to run on this machine alone."
        )


def _has_ddp_config(path: str) -> bool:
    """Returns whether the config file at `path` can be read and has a `ddp_config` section that is not empty."""
    try:
        return bool(read_config_file(path, path.endswith(".json")).get("ddp_config"))
    except (OSError, ValueError):
        return False


def add_ddp_variables(args: argparse.Namespace, environment: dict[str, str]) -> None:
    """
    Writes the communication settings into `environment`, which the launched ranks get, as `ACCELERATE_DDP_*`
    variables.

    The settings are merged from the launch flags, the launcher's own variables and the config file, in that order of
    precedence.
    """
    write_environment(launch_layers(args), environment)


def export_through_mpirun(command: list[str], environment: dict[str, str], is_open_mpi: bool) -> None:
    """
    Edits mpirun's `command` and `environment` in place, so that the ranks on every machine get accelerate's variables.

    For Open MPI, this adds a `-x NAME` argument for each variable. Other MPIs pass on the whole environment by
    themselves. `ACCELERATE_DDP_NODE` is not passed on, because it identifies a machine and so must differ between
    machines.
    """
    if is_open_mpi:
        # `-x` gets only each variable's name, so that mpirun parses no value. Open MPI refuses `-x` together with
        # `OMPI_MCA_mca_base_env_list`, so the entries of that list are turned into `-x` arguments too.
        names = [name for name in environment if name.startswith(_SHARED_VARIABLES) and name != _NODE_VARIABLE]
        listed = environment.pop(_OPEN_MPI_LIST, "").split(environment.get(f"{_OPEN_MPI_LIST}_delimiter") or ";")
        command[1:1] = [word for name in filter(None, names + listed) for word in ("-x", name)]
    elif environment.pop(_NODE_VARIABLE, None):
        # Intel MPI, MPICH and MVAPICH pass on the whole environment by themselves.
        logger.warning(f"{_NODE_VARIABLE} is ignored here, as this mpirun would copy it to every machine.")


@contextmanager
def without_ddp_variables() -> Iterator[None]:
    """
    Removes the variables that carry communication settings from `os.environ` for the duration of the block.

    torchrun's workers inherit the launcher's environment. They would otherwise see a variable that the launcher means
    to leave out, such as one with the options of a hook that a launch flag has replaced.
    """
    hidden = clear_variables(os.environ)
    try:
        yield
    finally:
        os.environ.update(hidden)
