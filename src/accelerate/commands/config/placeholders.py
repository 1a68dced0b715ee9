"""
Checks placeholders in a config file, such as `machine_rank: $RANK`, where a number or a boolean is expected.

A placeholder is harmless if a flag replaces it or the launch does not use it. It can therefore be judged only once the
flags are known, and not while the file is read.
"""

import argparse
from dataclasses import MISSING, fields

from .config_args import BaseConfig, default_config_file
from .reading import read_value


def refuse_used_placeholders(args: argparse.Namespace, config: BaseConfig) -> None:
    """
    Raises `ValueError` if this launch would use a value of `config` that should be a number or a boolean and is not.

    `config` holds the config file's settings, and `args` the flags of `accelerate launch`. An example is the
    placeholder in `machine_rank: $RANK`. Such a value is accepted if a flag in `args` replaces it, or if the launch
    does not read it, as with `machine_rank` on one machine. The value is then reset in `config`, to its default or, if
    it has none, to `False`.
    """
    unreadable = {}
    for field in fields(config):
        try:
            read_value(field.name, getattr(config, field.name))
        except ValueError as error:
            unreadable[field.name] = error
            setattr(config, field.name, False if field.default is MISSING else field.default)

    def setting(name: str) -> int:
        return getattr(args, name, None) or getattr(config, name, None) or 0

    machines, on_tpu = setting("num_machines"), args.tpu or config.distributed_type == "XLA"
    is_read = {
        "machine_rank": machines > 1,
        "same_network": machines > 1,
        "main_process_port": machines > 1 or setting("num_processes") > 1,
        "tpu_use_cluster": on_tpu,
        "tpu_use_sudo": on_tpu,
        "use_cpu": not args.cpu,
    }
    for name, reason in unreadable.items():
        flag = getattr(args, name, None)
        if is_read.get(name, True) and (flag is None or flag is False):
            raise ValueError(
                f"Cannot read the config file at {args.config_file or default_config_file}: {reason}. Correct it, or "
                f"pass `--{'cpu' if name == 'use_cpu' else name}`."
            )
