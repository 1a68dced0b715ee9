"""`make test-clients`: scripts of other libraries, which know nothing of hooks, beside their own plain run."""

import re
from pathlib import Path

import pytest
import torch
from comm_hooks.commands import HAS_GPUS, launch, run


def trained(script, folder, *flags):
    hardware = ["--multi_gpu" if HAS_GPUS else "--cpu", "--num_processes", 2]
    printed = run(launch(*hardware, "--ddp_comm_report", *flags, Path(__file__).with_name(script), folder))
    amount, unit = re.findall(r"sends ([\d.]+) ([kM])B a step", printed)[-1]
    return {**torch.load(folder / "result.pt"), "sent": float(amount) * {"k": 1e3, "M": 1e6}[unit]}


@pytest.fixture(scope="module", params=["embeddings.py", "sft.py", "dpo.py", "diffusion.py"])
def client(request, tmp_path_factory):
    return request.param, trained(request.param, tmp_path_factory.mktemp("plain"))


def distance(ours, plain):
    return (ours["movement"] - plain["movement"]).norm() / plain["movement"].norm()


def test_int4_sends_far_less_and_moves_the_weights_alike(client, tmp_path):
    script, plain = client
    ours = trained(script, tmp_path, "--ddp_comm_hook", "int4")
    assert ours["sent"] < plain["sent"] / 4 and 0 < distance(ours, plain) < 0.4


@pytest.mark.parametrize("flag, sent", [("--ddp_shard_optimizer", 1.5), ("--ddp_shard_gradients", 1)])
def test_a_sharded_optimizer_holds_half_and_moves_the_weights_the_same(flag, sent, client, tmp_path):
    script, plain = client
    ours = trained(script, tmp_path, flag)
    assert ours["sent"] == pytest.approx(sent * plain["sent"], rel=0.1)
    assert ours["held"] == pytest.approx(plain["held"] / 2, rel=0.05) and distance(ours, plain) < 1e-2
