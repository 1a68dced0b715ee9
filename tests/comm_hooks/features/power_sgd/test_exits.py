import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ...commands import finish, start
from ...ranks import free_port, on_new_ranks
from ...training import fields_for, prepared_mlp, train


pytestmark = pytest.mark.slow


def start_ranks(how, folder):
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, Path(__file__).with_name("ending.py"), how, folder]
    return [start(command, {**shared, "RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]


def test_an_exception_ends_the_process_whatever_the_others_do(tmp_path):
    main, other = start_ranks("fail", tmp_path)
    try:
        assert "the script has failed" in finish(other, succeeds=False, deadline=90) and main.poll() is None
    finally:
        main.send_signal(signal.SIGKILL)
        finish(main, succeeds=False)


def test_a_rank_that_has_called_sys_exit_leaves_once_a_peer_waits_for_it(tmp_path):
    main, other = ranks = start_ranks("status", tmp_path)
    for rank in reversed(ranks):
        finish(rank, succeeds=False, deadline=90)
    assert (main.returncode, other.returncode) == (1, 7)


@pytest.mark.parametrize("how", ["succeed", "interrupt"])
def test_a_rank_stays_for_a_late_save_if_it_succeeds_or_has_saved_too(how, tmp_path):
    for rank in start_ranks(how, tmp_path):
        assert "Saving without" not in finish(rank, succeeds=how == "succeed", deadline=90)
    assert torch.load(tmp_path / "optimizer.bin")["ddp_comm_state"]["models"][0]["residuals"][0].any()


def leave_a_group_waiting():
    accelerator, model, optimizer = prepared_mlp(fields_for("power_sgd"))
    group = dist.new_group(backend="gloo")
    train(accelerator, model, optimizer, range(1))
    if accelerator.is_main_process:
        dist.barrier(group)


def test_a_rank_that_stays_holds_up_no_group_of_the_scripts():
    assert [code for code, _ in on_new_ranks(leave_a_group_waiting)] == [1, 0]
