"""Config files, answers to `accelerate config`, and set-ups that cannot run on CPUs."""

from types import SimpleNamespace
from unittest.mock import patch

import torch
import yaml

from accelerate import Accelerator
from accelerate.commands.config.config import config_command
from accelerate.commands.menu import BulletMenu

from ..ranks import messages


HEAD = "distributed_type: MULTI_CPU\nuse_cpu: true\nnum_processes: 2\nmixed_precision: no\n"


def config_file(folder, text):
    (folder / "config.yaml").write_bytes(("\ufeff" + HEAD + text).replace("\n", "\r\n").encode())
    return str(folder / "config.yaml")


ON_CPUS, ON_GPUS = ("type of machine", "multi-CPU"), ("type of machine", "multi-GPU")
TWO_MACHINES = [("How many different machines", "2"), ("IP address", "127.0.0.1"), ("port", "29500")]


def interview(folder, *replies):
    """
    Runs `accelerate config` in this process. Returns the file's `ddp_config`, and each question with its menu.

    Each reply is some words of a question, and the answer or the start of a menu's line. They are used up in order,
    and other questions get their defaults.
    """
    replies, asked = list(replies), {}

    def answer(question):
        asked.setdefault(question, [])
        return replies.pop(0)[1] if replies and replies[0][0] in question else ""

    def choose(menu, default_choice=0):
        asked[menu.prompt], start = menu.choices, answer(menu.prompt)
        return [str(line).startswith(start) for line in menu.choices].index(True) if start else default_choice

    with patch("builtins.input", answer), patch.object(BulletMenu, "run", choose):
        config_command(SimpleNamespace(config_file=str(folder / "config.yaml")))
    assert not replies, asked
    return yaml.safe_load((folder / "config.yaml").read_text()).get("ddp_config", "no section"), asked


def posing_as(kind, fields, deepspeed_config=None):
    """Neither FSDP1 nor DeepSpeed runs on CPUs, so only the state names it."""
    accelerator = Accelerator(cpu=True, comm_hook=fields)
    plugin = SimpleNamespace(selected=True, deepspeed_config=deepspeed_config)
    accelerator.state.fsdp_plugin, accelerator.state.deepspeed_plugins = SimpleNamespace(fsdp_version=1), plugin
    accelerator.state.distributed_type = kind
    return accelerator


def said_by_prepare(accelerator):
    with messages() as said:
        accelerator.prepare_optimizer(torch.optim.SGD(torch.nn.Linear(2, 2).parameters()))
    return said
