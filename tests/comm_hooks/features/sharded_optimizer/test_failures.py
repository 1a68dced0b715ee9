"""A sharded optimizer beside a rank that dies or is interrupted."""

import signal
import sys

import pytest
import torch
from parameterized import parameterized

from accelerate.utils import ProjectConfiguration

from ...ddp.checks import check_all_learn_of_a_kill, check_nothing_is_left, check_survivors_raise
from ...ranks import THREE_BY_TWO, TWO_BY_TWO, on_new_ranks
from ...training import (
    loss_on_batch,
    prepared_mlp,
    train,
)
from ..power_sgd.saving import (
    files_in,
    lose_a_rank,
)
from .building import GRADIENTS, STATE, both_fields, sharded


@parameterized.expand(["interrupt", "exit", "raise"])
@pytest.mark.slow
def test_survivors_raise(fault):
    check_survivors_raise(sharded(GRADIENTS), fault)


@pytest.mark.parametrize(
    "field, layout, fault",
    [(GRADIENTS, THREE_BY_TWO, "kill"), (GRADIENTS, TWO_BY_TWO, "kill_in_step"), (STATE, TWO_BY_TWO, "kill_in_step")],
)
@pytest.mark.slow
def test_ranks_that_never_talk_to_a_killed_one_raise_too(field, layout, fault, tmp_path):
    check_all_learn_of_a_kill(sharded(field), layout, tmp_path, fault)


@both_fields
def test_no_thread_or_socket_is_left(field):
    check_nothing_is_left(sharded(field))


def save_after_a_death(field, folder):
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1)
    accelerator = lose_a_rank({field: True}, folder, project_config=project)
    if accelerator.is_main_process:
        before = files_in(folder)
        with pytest.raises(RuntimeError, match="rank 1 is gone"):
            accelerator.save_state(folder)
        assert before and files_in(folder) == before


@both_fields
def test_after_a_death_a_save_leaves_the_last_one(field, tmp_path):
    assert on_new_ranks(save_after_a_death, field, tmp_path, size=3) == [(0, None)] * 3


def on_entering(function, action):
    def watch(frame, event, argument):
        if event == "call" and frame.f_code.co_name == function:
            sys.setprofile(None)
            action()

    sys.setprofile(watch)


def signal_in_a_step(field, folder):
    accelerator, model, optimizer = prepared_mlp({field: True})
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


@both_fields
def test_a_save_in_mid_step_says_at_once_why_it_cannot(field, tmp_path):
    assert on_new_ranks(signal_in_a_step, field, tmp_path) == [(0, {})] * 2


def interrupt_at_the_start_of_a_step(field, folder):
    """Rank 1 is interrupted before its step, which the main rank is by then waiting in."""
    accelerator, model, optimizer = prepared_mlp({field: True})
    train(accelerator, model, optimizer, range(2))
    try:
        accelerator.backward(loss_on_batch(model, 2))
        if not accelerator.is_main_process:
            raise KeyboardInterrupt
        optimizer.step()
    except BaseException:
        accelerator.save_state(folder)
        raise


@both_fields
def test_a_step_that_has_only_waited_for_a_peer_leaves_the_state_fit_to_save(field, tmp_path):
    assert "has exited" in on_new_ranks(interrupt_at_the_start_of_a_step, field, tmp_path)[0][1]
    assert torch.load(tmp_path / "optimizer.bin")["state"][0]["step"] == 2
