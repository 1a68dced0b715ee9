"""Saves without a prepared optimizer, through torch.distributed.checkpoint, and at odd moments."""

import pytest
import torch
from parameterized import parameterized

from ...checkpoint.runs import KEY
from ...ranks import close_pools, messages, on_new_ranks, on_ranks
from ...runtime.checks import said_on_an_unknown_device
from ...training import accelerator_for, loss_on_batch, mlp, prepared_mlp, relative_error, train, weights_of
from .saving import WARMING_UP, load_and_save_alone, lose_a_rank, save_alone, through_dcp, train_beside_a_saver


def leg_without_a_carrier(kind, steps, load=None, save=None):
    accelerator = accelerator_for(WARMING_UP)
    model = accelerator.prepare(mlp())
    weights = list(model.parameters())
    stepped = [torch.nn.Parameter(weight.detach()) for weight in weights] if kind == "masters" else weights
    optimizers = [torch.optim.SGD(stepped[:2], lr=0.1), torch.optim.SGD(stepped[2:], lr=0.1)]
    for index in range({"unprepared": 0, "half": 1, "masters": 2}[kind]):
        optimizers[index] = accelerator.prepare(optimizers[index])
    with messages() as said:
        if load:
            accelerator.load_state(load)
        for step in steps:
            model.zero_grad()
            accelerator.backward(loss_on_batch(model, step))
            for master, weight in zip(stepped, weights):
                master.grad = weight.grad
            for optimizer in optimizers:
                optimizer.step()
        if save:
            accelerator.save_state(save)
        optimizers[1].state_dict()
    return weights_of(model), said


@pytest.mark.parametrize("kind", ["unprepared", "half", "masters"])
def test_state_that_no_optimizer_carries_resumes_or_is_warned_of(kind, tmp_path):
    # The warning counts every model of the process, and torch's caches may hold on to an earlier test's.
    if kind == "masters":
        close_pools()
    assert on_ranks(leg_without_a_carrier, kind, range(5), save=tmp_path)[0][1] == []
    resumed, _ = on_ranks(leg_without_a_carrier, kind, range(5, 9), tmp_path)[0]
    straight, said = on_ranks(leg_without_a_carrier, kind, range(9))[0]
    assert relative_error(resumed, straight) < 1e-6 and len(said) == 1 and "left out" in said[0]
    on_ranks(save_one_step, WARMING_UP, tmp_path)
    assert not (tmp_path / f"{KEY}.bin").exists()


def save_one_step(fields, folder):
    accelerator, model, optimizer = prepared_mlp(fields)
    train(accelerator, model, optimizer, range(1))
    accelerator.save_state(folder)


@pytest.mark.parametrize("way", ["helpers", "objects", "dicts"])
def test_dcp_resumes_exactly_or_warns_at_the_save(way, tmp_path):
    # Until its warm-up is over, PowerSGD is exact.
    error, said = on_ranks(through_dcp, {}, WARMING_UP, way, tmp_path / "a")[0]
    assert error < 1e-5 and not said
    error, said = on_ranks(through_dcp, WARMING_UP, WARMING_UP, way, tmp_path / "b")[0]
    assert error < 0.2 and said and all("left out of `torch.distributed.checkpoint`" in line for line in said)


@parameterized.expand(["train", "exit"])
def test_the_main_rank_saves_alone(meanwhile):
    assert on_new_ranks(save_alone, WARMING_UP, meanwhile, size=3) == [(0, None)] * 3


def test_a_rank_that_has_loaded_needs_no_peer_to_save():
    on_ranks(load_and_save_alone, WARMING_UP)


def save_after_a_death(folder):
    accelerator = lose_a_rank(WARMING_UP, folder)
    if accelerator.is_main_process:
        with pytest.warns(UserWarning, match="rank 1 is gone"):
            accelerator.save_state(folder)
        saved = torch.load(folder / "optimizer.bin")
        assert saved["state"][0]["step"] == saved[KEY]["models"][0]["steps"] == 6
        assert len(saved[KEY]["models"][0]["residuals"]) == 3


def test_after_a_death_a_save_is_whole(tmp_path):
    assert on_new_ranks(save_after_a_death, tmp_path, size=3) == [(0, None)] * 3


def test_a_save_on_another_thread_does_not_change_training():
    assert torch.equal(*(on_ranks(train_beside_a_saver, WARMING_UP, saves)[0][0] for saves in (True, False)))


def test_without_streams_it_warns_that_a_save_may_time_out():
    assert "Saving" in on_ranks(said_on_an_unknown_device, "power_sgd", "runtime.state_server")[0]
