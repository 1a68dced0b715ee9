"""Lets `accelerate launch` start several CPU processes through torchrun, in the way that it starts GPU processes."""

import argparse
import logging
import os

from .config.config_args import BaseConfig


logger = logging.getLogger(__name__)
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK")
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


def has_outer_launcher() -> bool:
    """
    Returns whether this process is itself a rank that torchrun or mpirun has started, judging by its environment.
    """
    return any(os.environ.get(name, "-1") not in ("", "-1") for name in (*_RANK_VARIABLES, *_SIZE_VARIABLES))


def needs_cpu_processes(args: argparse.Namespace, defaults: BaseConfig | None) -> bool:
    """
    Returns whether `accelerate launch` has to start several CPU processes itself.

    That is so if the user asks for more than one CPU process, and no other launcher starts them. Another launcher does
    if an mpirun hostfile is set, or if this process is itself a rank of torchrun or mpirun. Raises if FSDP is
    requested for CPU ranks that another launcher starts, and warns if it is requested for one CPU process. `defaults`
    holds the config file's settings, if a file is used.
    """
    on_cpu = args.cpu or args.use_cpu or (defaults is not None and defaults.distributed_type == "MULTI_CPU")
    several = (args.num_processes or 1) > 1
    is_started = args.mpirun_hostfile is not None or has_outer_launcher()
    if on_cpu and is_started and args.use_fsdp:
        raise ValueError(
            "`accelerate launch` cannot pass FSDP's settings to CPU ranks that mpirun or another launcher starts. Let "
            "it start them, or pass `Accelerator(fsdp_plugin=...)` in the script."
        )
    if on_cpu and not several and args.use_fsdp:
        logger.warning("FSDP has no effect on one CPU process. Pass `--num_processes 2` or more.")
    return bool(on_cpu and several and not is_started)


def cpu_variables(args: argparse.Namespace) -> dict[str, str]:
    """
    Returns the environment variables that make processes train on CPUs, when `accelerate launch` starts them through
    torchrun as it starts GPU processes.

    Raises `ValueError` if `num_processes` is not a multiple of `num_machines`, or if there are several machines and no
    `main_process_ip`. If FSDP is requested with neither a version nor an `fsdp_config`, this function also sets
    `args.fsdp_version` to "2", because FSDP1 cannot run on CPUs.
    """
    if args.num_processes % args.num_machines:
        raise ValueError(
            f"`num_processes` ({args.num_processes}) is the total over all machines, so it must be a multiple of "
            f"`num_machines` ({args.num_machines})."
        )
    if args.num_machines > 1 and args.main_process_ip is None:
        raise ValueError("With several machines, pass the first one's address as `--main_process_ip`.")
    # The flag's default is FSDP1, which cannot run on CPUs.
    names_version = getattr(args, "fsdp_config", None) or "fsdp_version" in getattr(args, "nondefault", ())
    if args.use_fsdp and not names_version:
        args.fsdp_version = "2"
    return {"ACCELERATE_USE_CPU": "true"}
