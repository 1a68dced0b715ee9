"""How a rank ends."""

import sys

from ..commands import launch, run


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


def test_gloo_frees_its_last_tensor_before_python_shuts_down():
    command = launch("--cpu", "--num_processes", 2, "--no_python", sys.executable, "-c", LATE_COLLECTIVE)
    output = run(command)
    # gloo can also win the race by luck, so the pause itself is checked too.
    assert output.count("<paused>") == 2 and output.count("<freed: True>") == 2
