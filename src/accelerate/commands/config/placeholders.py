"""Judges the values of a config file that are no number or boolean, once it is known which of them a launch uses."""

import argparse
from dataclasses import MISSING, fields

from .config_args import BaseConfig, default_config_file
from .reading import read_value


def refuse_used_placeholders(args: argparse.Namespace, config: BaseConfig) -> None:
    """Raises for such a value that counts. One that a flag replaces, or that nothing reads, gets its default."""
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
    for name, fault in unreadable.items():
        flag = getattr(args, name, None)
        if is_read.get(name, True) and (flag is None or flag is False):
            raise ValueError(
                f"Cannot read the config file at {args.config_file or default_config_file}: {fault}. Correct it, or "
                f"pass `--{'cpu' if name == 'use_cpu' else name}`."
            )
