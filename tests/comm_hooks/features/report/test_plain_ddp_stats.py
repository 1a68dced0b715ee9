"""With `comm_report`, `comm_stats` also measures a model without a built-in hook."""

import pytest

from accelerate import Accelerator

from ...config.setups import said_by_prepare
from ...measuring import counted
from ...ranks import counts_bytes, on_ranks


@counts_bytes
@pytest.mark.parametrize("registers", [False, True])
def test_comm_stats_counts_plain_ddp_and_times_a_hook_that_the_script_registers(registers):
    stats, written = on_ranks(counted, {"comm_report": True}, registers, size=3)[0]
    assert stats["steps"] == 3 and stats["wait_seconds"] > 0
    assert stats["bytes_plain_ddp"] == pytest.approx(written, rel=0.02)
    assert stats["bytes_sent"] == (0 if registers else stats["bytes_plain_ddp"])


def test_with_one_process_the_report_is_idle(fresh_state):
    (line,) = said_by_prepare(Accelerator(cpu=True, comm_hook={"comm_report": 1}))
    assert "`ddp_comm_report` is idle" in line
