"""FSDP2 on CPU ranks, by each way of asking for it."""

import sys

import pytest
import torch

from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.commands.launch_cpu import needs_cpu_processes

from ..commands import launch, run, torchrun
from ..ranks import messages, on_new_ranks


SCRIPT = """
import sys, accelerate, torch
plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2) if sys.argv[1:] else None
accelerator, model = accelerate.Accelerator(fsdp_plugin=plugin), torch.nn.Linear(4, 6)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
accelerator.backward(model(torch.full((4,), 1.0 + accelerator.process_index)).sum())
accelerator.wait_for_everyone()
print(f"<{model.weight.grad.to_local().sum()} in {len(model.weight.to_local())} rows on {accelerator.device}>")
accelerator.end_training()
"""
CONFIG = "distributed_type: FSDP\nuse_cpu: true\nnum_processes: 2\nfsdp_config:\n  fsdp_version: 2\n"


@pytest.mark.parametrize("way", ["flags", "file", "plugin"])
def test_the_model_is_sharded_and_gradients_are_averaged(way, tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG)
    starter = {
        "flags": launch("--cpu", "--use_fsdp", "--num_processes", 2),
        "file": launch("--config_file", tmp_path / "config.yaml"),
        "plugin": torchrun(),
    }[way]
    command = [*starter, "--no_python", sys.executable, "-c", SCRIPT, *["plugin"] * (way == "plugin")]
    assert run(command, {"CUDA_VISIBLE_DEVICES": ""}).count("<18.0 in 3 rows on cpu") == 2


def under_fsdp1():
    with messages() as said:
        accelerator = Accelerator(cpu=True, fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=1))
    return type(accelerator.prepare(torch.nn.Linear(1, 1))).__name__, any("FSDP1 does not run" in s for s in said)


def test_fsdp1_says_that_it_becomes_ddp():
    assert on_new_ranks(under_fsdp1) == [(0, ("DistributedDataParallel", True))] * 2


def starts_ranks(*flags):
    arguments = launch_command_parser().parse_args(["--cpu", "--use_fsdp", *flags, "train.py"])
    return needs_cpu_processes(*_validate_launch_command(arguments)[:2])


def test_the_launcher_says_when_it_cannot_pass_fsdp_on(caplog):
    assert not starts_ranks("--num_processes=1") and "FSDP has no effect" in caplog.text
    with pytest.raises(ValueError, match="fsdp_plugin"):
        starts_ranks("--num_processes=2", "--mpirun_hostfile=hosts")
