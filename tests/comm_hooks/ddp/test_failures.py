"""Whatever goes wrong, no rank hangs. A hang would run into the deadline, which is far below the default timeout."""

import threading

import pytest
import torch.distributed as dist
from parameterized import parameterized

from ..ranks import TWO_BY_TWO, UNEQUAL, on_ranks
from ..training import DISTINCT_HOOKS, accelerator_for, fields_for, loss_on_batch, mlp
from .checks import check_a_stall_ends, check_all_learn_of_a_kill, check_nothing_is_left, check_survivors_raise


@parameterized.expand(["interrupt", "exit", "raise"])
@pytest.mark.slow
def test_survivors_raise(fault):
    check_survivors_raise(fields_for("fp16"), fault)


@pytest.mark.parametrize("layout", [TWO_BY_TWO, UNEQUAL])
@pytest.mark.slow
def test_ranks_that_never_talk_to_a_killed_one_raise_too(layout, tmp_path):
    check_all_learn_of_a_kill(fields_for("fp16"), layout, tmp_path)


def test_the_users_timeout_ends_a_stall():
    check_a_stall_ends(fields_for("fp16"), TWO_BY_TWO)


@parameterized.expand(DISTINCT_HOOKS)
def test_no_thread_or_socket_is_left(hook):
    check_nothing_is_left(fields_for(hook))


def resources_without_a_hook():
    accelerator, model = accelerator_for({}), mlp()
    python_threads = threading.active_count()
    groups = dist.get_pg_count()
    model = accelerator.prepare(model)
    loss_on_batch(model, 0).backward()
    return threading.active_count() <= python_threads, dist.get_pg_count() == groups, model._comm_hooks


def test_without_a_hook_nothing_is_added():
    assert on_ranks(resources_without_a_hook)[0] == (True, True, [])
