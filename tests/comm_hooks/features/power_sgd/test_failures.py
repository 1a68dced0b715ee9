"""PowerSGD's ranks also serve each other's saves, which must not make any of them hang."""

import os

import pytest
import torch.distributed as dist
from parameterized import parameterized

from ...ddp.checks import check_a_stall_ends, check_all_learn_of_a_kill, check_survivors_raise
from ...ranks import TWO_BY_TWO, on_new_ranks
from ...training import fields_for, prepared_mlp, train


@parameterized.expand(["interrupt", "exit", "raise"])
@pytest.mark.slow
def test_survivors_raise(fault):
    check_survivors_raise(fields_for("power_sgd"), fault)


def test_ranks_that_never_talk_to_a_killed_one_raise_too(tmp_path):
    check_all_learn_of_a_kill(fields_for("power_sgd"), TWO_BY_TWO, tmp_path)


@pytest.mark.slow
def test_the_users_timeout_ends_a_stall():
    check_a_stall_ends(fields_for("power_sgd"), 2)


def leave(then):
    accelerator, model, optimizer = prepared_mlp(fields_for("power_sgd"))
    train(accelerator, model, optimizer, range(2))
    dist.barrier()
    if dist.get_rank() == 1:
        return
    if then == "barrier":
        dist.barrier()
    elif then == "train":
        train(accelerator, model, optimizer, range(1))
    elif then == "vanish":
        os._exit(0)


@parameterized.expand(["barrier", "train"])
@pytest.mark.slow
def test_a_rank_that_waits_for_the_last_save_holds_up_no_collective(then):
    assert [code for code, _ in on_new_ranks(leave, then)] == [1, 0]


def test_a_rank_does_not_wait_for_a_save_by_a_dead_one():
    assert [code for code, _ in on_new_ranks(leave, "vanish")] == [0, 0]
