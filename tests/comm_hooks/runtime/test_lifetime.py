"""How a rank ends."""

import sys
from unittest.mock import patch

import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from accelerate.comm_hooks.runtime import lifetime

from ..commands import launch, run
from ..ranks import on_new_ranks


# Exit handlers run last to first. With so long an interval, gloo gets the GIL only if the main thread gives it up.
LATE_COLLECTIVE = """
import atexit, sys, time, weakref
atexit.register(lambda: print(f"<freed: {sent() is None}>"))
import multiprocessing.util, accelerate, torch, torch.distributed as dist
accelerator = accelerate.Accelerator()
accelerator.prepare(torch.nn.Linear(1, 1))
alone, _ = dist.new_subgroups(1)
accelerator.wait_for_everyone()

def send():
    global sent
    sys.setswitchinterval(100)
    # Any pause is stretched, so that the machine's load decides nothing.
    time.sleep = lambda seconds, sleep=time.sleep: (sleep(30 * seconds), print("<paused>"))
    tensor = torch.ones(4)
    sent = weakref.ref(tensor)
    dist.all_reduce(torch.ones(2**20), group=alone, async_op=True)
    dist.all_reduce(tensor, group=alone, async_op=True)

multiprocessing.util.Finalize(None, send, exitpriority=0)
"""


@pytest.mark.slow
def test_gloo_frees_its_last_tensor_before_python_shuts_down():
    command = launch("--cpu", "--num_processes", 2, "--no_python", sys.executable, "-c", LATE_COLLECTIVE)
    output = run(command)
    # gloo can also win the race by luck, so the pause itself is checked too.
    assert output.count("<paused>") == 2 and output.count("<freed: True>") == 2


def pauses_at_exit(first, later):
    """torch's backend "fake" stands for one such as NCCL, which needs a GPU."""
    dist.init_process_group(first, store=FakeStore() if first == "fake" else dist.HashStore(), rank=0, world_size=1)
    lifetime.let_gloo_finish_at_exit()
    dist.destroy_process_group()
    if later:
        dist.init_process_group(later, store=dist.HashStore(), rank=0, world_size=1)
    with patch.object(lifetime.time, "sleep") as sleep:
        lifetime._pause_at_exit()._run()
    return sleep.called


@pytest.mark.parametrize("first, later, pauses", [("fake", None, False), ("gloo", None, True), ("fake", "gloo", True)])
def test_only_a_process_that_has_had_a_gloo_group_pauses(first, later, pauses):
    assert on_new_ranks(pauses_at_exit, first, later, size=1) == [(0, pauses)]
