"""`auto` stops at `int8` under an optimizer that is not known to work value by value."""

import pytest
import torch
import torch.distributed as dist

from accelerate.comm_hooks.features.auto.optimizers import tolerates_noise

from ...ranks import messages, on_ranks
from ...training import accelerator_for, fields_for, mlp, prepared_mlp, the_same_everywhere, train, weights_of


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


def with_a_probe_on_one_rank(probe_step):
    accelerator, model, optimizer = prepared_mlp(fields_for("auto", pinned=False))
    probe, ratios = torch.optim.Adafactor([torch.ones(2)]), []
    for step in range(probe_step + 36):
        accelerator.comm_stats(reset=True)
        train(accelerator, model, optimizer, [step])
        ratios.append(accelerator.comm_stats()["compression_ratio"])
        if step == probe_step and dist.get_rank() == 1:
            probe.step()
    return weights_of(model), max(ratios[probe_step + 3 :]), accelerator.comm_stats()["auto_bits"]


def test_all_ranks_stop_at_eight_bits_if_one_alone_steps_such_an_optimizer():
    weights, ratios, bits = zip(*on_ranks(with_a_probe_on_one_rank, 7))
    the_same_everywhere(weights)
    assert max(ratios) < 4 and bits[0] == bits[1] >= 8


def load_choice(optimizer, wait_seconds):
    saved = optimizer.state_dict()
    saved["ddp_comm_state"]["models"][0].update(choice="int4", wait_seconds=wait_seconds)
    optimizer.load_state_dict(saved)


def resumed_differently(waits, words):
    accelerator, model, optimizer = prepared_mlp(fields_for("auto", pinned=False))
    if (wait := waits[dist.get_rank()]) is not None:
        load_choice(optimizer, wait)
    with pytest.raises(ValueError, match=words):
        train(accelerator, model, optimizer, [0])


@pytest.mark.parametrize(
    "waits, words",
    [((None, 0.5), "rank 0: it has not chosen yet; rank 1: it has chosen int4"), ((0.25, 0.5), "0.25 s.*0.5 s")],
)
def test_every_rank_raises_if_they_have_resumed_differently(waits, words):
    on_ranks(resumed_differently, waits, words)


def weights_after_a_load_on_one_rank():
    accelerator, model, optimizer = prepared_mlp(fields_for("auto", pinned=False))
    train(accelerator, model, optimizer, range(3))
    if dist.get_rank() == 0:
        load_choice(optimizer, 0.5)
    train(accelerator, model, optimizer, range(3, 7))
    assert accelerator.comm_stats()["auto_bits"] == 0
    return weights_of(model)


def test_a_load_on_one_rank_in_the_middle_of_a_run_leaves_the_search_alone():
    the_same_everywhere(on_ranks(weights_after_a_load_on_one_rank))
