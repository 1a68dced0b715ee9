"""Saves without a prepared optimizer, through torch.distributed.checkpoint, and at odd moments."""

import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from accelerate.utils import ProjectConfiguration

from ..ranks import messages, on_new_ranks, on_ranks
from ..training import (
    ALL_HOOKS,
    accelerator_for,
    fields_for,
    loss_on_batch,
    mlp,
    prepared_mlp,
    relative_error,
    train,
    weights_of,
)
from .runs import KEY


LOW_RANK = fields_for("power_sgd", options={"start_powerSGD_iter": 2})
SHARDED = {"shard_optimizer": True}


def keys_and_messages(hook):
    accelerator, model, optimizer = prepared_mlp(fields_for(hook))
    accelerator.prepare(mlp())
    train(accelerator, model, optimizer, range(1))
    with messages() as said:
        optimizer.state_dict()
        optimizer.load_state_dict(optimizer.optimizer.state_dict())
    return set(optimizer.state_dict()), said


@pytest.mark.parametrize("hook", ALL_HOOKS)
def test_only_a_hook_with_state_adds_a_key_or_misses_one(hook):
    keys, said = on_ranks(keys_and_messages, hook)[0]
    if "power" in hook:
        assert KEY in keys and "afresh" in said[0] and "left out" in said[1] and len(said) == 2
    else:
        assert keys == {"state", "param_groups"} and not said


def leg_without_a_carrier(kind, steps, load=None, save=None):
    accelerator = accelerator_for(LOW_RANK)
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
    assert on_ranks(leg_without_a_carrier, kind, range(5), save=tmp_path)[0][1] == []
    resumed, _ = on_ranks(leg_without_a_carrier, kind, range(5, 9), tmp_path)[0]
    straight, said = on_ranks(leg_without_a_carrier, kind, range(9))[0]
    assert relative_error(resumed, straight) < 1e-6 and len(said) == 1 and "left out" in said[0]
    on_ranks(save_one_step, LOW_RANK, tmp_path)
    assert not (tmp_path / f"{KEY}.bin").exists()


def save_one_step(fields, folder):
    accelerator, model, optimizer = prepared_mlp(fields)
    train(accelerator, model, optimizer, range(1))
    accelerator.save_state(folder)


def through_dcp(before, after, way, folder):
    def contents(model, optimizer):
        if way == "helpers":
            return dict(zip("mo", get_state_dict(model, optimizer)))
        return {"m": model, "o": optimizer} if way == "objects" else {"m": model, "o": optimizer.state_dict()}

    (accelerator, *saver), (other, *loader) = prepared_mlp(before), prepared_mlp(after)
    train(accelerator, *saver, range(4))
    train(other, *loader, range(1))
    with messages() as said:
        dcp.save(contents(*saver), checkpoint_id=folder)
    dcp.load(loaded := contents(*loader), checkpoint_id=folder)
    if way == "helpers":
        set_state_dict(*loader, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    elif way == "dicts":
        loader[1].load_state_dict(loaded["o"])
    train(accelerator, *saver, range(2))
    train(other, *loader, range(2))
    return relative_error(weights_of(loader[0]), weights_of(saver[0])), [line for line in said if "hook" in line]


@pytest.mark.parametrize("way", ["helpers", "objects", "dicts"])
def test_dcp_resumes_exactly_or_warns_at_the_save(way, tmp_path):
    int4 = fields_for("int4", **SHARDED)
    assert on_ranks(through_dcp, int4, int4, way, tmp_path / "a")[0] == (0, [])
    # Until its warm-up is over, PowerSGD is exact.
    error, said = on_ranks(through_dcp, {}, LOW_RANK, way, tmp_path / "b")[0]
    assert error < 1e-5 and not said
    error, said = on_ranks(through_dcp, LOW_RANK, LOW_RANK, way, tmp_path / "c")[0]
    assert error < 0.2 and said and all("left out of `torch.distributed.checkpoint`" in line for line in said)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def save_after_a_death(fields, folder):
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=fields == SHARDED, total_limit=1)
    accelerator, model, optimizer = prepared_mlp(fields, project_config=project)
    train(accelerator, model, optimizer, range(3))
    accelerator.save_state(folder)
    train(accelerator, model, optimizer, range(3))
    dist.barrier()
    if accelerator.process_index == 1:
        os._exit(0)
    if accelerator.is_main_process:
        time.sleep(0.3)
        before = files_in(folder)
        if fields == SHARDED:
            with pytest.raises(RuntimeError, match="rank 1 is gone"):
                accelerator.save_state(folder)
            assert before and files_in(folder) == before
        else:
            with pytest.warns(UserWarning, match="rank 1 is gone"):
                accelerator.save_state(folder)
            saved = torch.load(folder / "optimizer.bin")
            assert saved["state"][0]["step"] == saved[KEY]["models"][0]["steps"] == 6
            assert len(saved[KEY]["models"][0]["residuals"]) == 3


@pytest.mark.parametrize("fields", [SHARDED, LOW_RANK])
def test_after_a_death_a_save_is_whole_or_leaves_the_last_one(fields, tmp_path):
    assert on_new_ranks(save_after_a_death, fields, tmp_path, size=3) == [(0, None)] * 3


def on_entering(function, action):
    def watch(frame, event, argument):
        if event == "call" and frame.f_code.co_name == function:
            sys.setprofile(None)
            action()

    sys.setprofile(watch)


def signal_in_a_step(folder):
    accelerator, model, optimizer = prepared_mlp(SHARDED)
    train(accelerator, model, optimizer, range(2))

    def save(*arguments):
        with pytest.raises(RuntimeError, match="middle of an optimizer step"):
            accelerator.save_state(folder)
        refusals.append(arguments)

    refusals = []
    signal.signal(signal.SIGTERM, save)
    on_entering("_init_group", lambda: signal.raise_signal(signal.SIGTERM))
    train(accelerator, model, optimizer, range(1))
    assert optimizer.state_dict()["state"][0]["step"] == 3
    signal.signal(signal.SIGINT, signal.default_int_handler)
    on_entering("_init_group", lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(accelerator, model, optimizer, range(1))
    save()
    assert len(refusals) == 2
    return files_in(folder)


def test_a_save_in_mid_step_says_at_once_why_it_cannot(tmp_path):
    assert on_new_ranks(signal_in_a_step, tmp_path) == [(0, {})] * 2


def interrupt_at_the_start_of_a_step(folder):
    """Rank 1 is interrupted before its step, which the main rank is by then waiting in."""
    accelerator, model, optimizer = prepared_mlp(SHARDED)
    train(accelerator, model, optimizer, range(2))
    try:
        accelerator.backward(loss_on_batch(model, 2))
        if not accelerator.is_main_process:
            raise KeyboardInterrupt
        optimizer.step()
    except BaseException:
        accelerator.save_state(folder)
        raise


def test_a_step_that_has_only_waited_for_a_peer_leaves_the_state_fit_to_save(tmp_path):
    assert "has exited" in on_new_ranks(interrupt_at_the_start_of_a_step, tmp_path)[0][1]
    assert torch.load(tmp_path / "optimizer.bin")["state"][0]["step"] == 2


def train_beside_a_saver(fields, saves):
    accelerator, model, optimizer = prepared_mlp(fields)
    train(accelerator, model, optimizer, range(2))
    stop, steps = threading.Event(), []

    def save():
        while not (stop.is_set() and steps):
            state = optimizer.state_dict()["state"]
            steps.append({values["step"].item() for values in state.values()})
            time.sleep(0.001)

    with messages():
        saver = threading.Thread(target=save)
        if saves := saves and accelerator.is_main_process:
            saver.start()
        train(accelerator, model, optimizer, range(6))
        stop.set()
        if saves:
            saver.join()
            assert steps and (fields != SHARDED or all(len(numbers) == 1 for numbers in steps))
    dist.barrier()
    return weights_of(model)


@pytest.mark.parametrize("fields", [SHARDED, LOW_RANK])
def test_a_save_on_another_thread_does_not_change_training(fields):
    assert torch.equal(*(on_ranks(train_beside_a_saver, fields, saves)[0] for saves in (True, False)))
