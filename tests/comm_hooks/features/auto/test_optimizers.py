"""`auto` stops at `int8` under an optimizer that is not known to work value by value."""

import pytest
import torch

from accelerate.comm_hooks.features.auto.optimizers import tolerates_noise

from ...ranks import messages, on_ranks
from ...training import accelerator_for, fields_for, mlp, train


@pytest.mark.parametrize(
    "name, expected",
    [(name, True) for name in "SGD AdamW RAdam PagedAdamW8bit Adam8bit AdamWFp8 FusedAdam DeepSpeedCPUAdam".split()]
    + [(name, False) for name in "Muon MuonWithAuxAdam Shampoo SOAP Adafactor GaLoreAdamW8bit FusedLAMB".split()],
)
def test_an_optimizer_is_known_by_its_name(name, expected):
    assert tolerates_noise(type(name, (torch.optim.SGD,), {})([torch.ones(1)])) is expected


def tried_under_muon():
    accelerator, module = accelerator_for(fields_for("auto", pinned=False, options={"allow_int2": True})), mlp()
    model, optimizer = accelerator.prepare(module, torch.optim.Muon([p for p in module.parameters() if p.dim() == 2]))
    with messages() as said:
        for step in range(32):
            accelerator.comm_stats(reset=True)
            train(accelerator, model, optimizer, [step])
            assert accelerator.comm_stats()["compression_ratio"] < 4
    return said


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch's Muon")
def test_it_never_tries_fewer_than_eight_bits_under_muon():
    line = on_ranks(tried_under_muon)[0][0]
    assert "int8" in line and "int4" not in line and "int2" not in line
