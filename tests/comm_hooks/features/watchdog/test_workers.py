"""The launcher gives up on torchrun only when no worker is left that could still be saving."""

import os
import subprocess
import threading
from unittest.mock import patch

from accelerate.comm_hooks.features.watchdog import workers


def test_a_worker_that_still_runs_keeps_the_launcher_alive():
    environment, stopped = {**os.environ, "TORCHELASTIC_RUN_ID": "test"}, threading.Event()
    first, second = (subprocess.Popen(["sleep", "600"], env=environment) for _ in range(2))
    with patch.multiple(workers, _POLL_SECONDS=0.01, _GRACE_SECONDS=0.05, exit_with_workers=stopped.set):
        threading.Thread(target=workers.end_blocked_launcher, args=[stopped]).start()
        try:
            assert not stopped.wait(1)
            first.kill()
            assert not stopped.wait(0.5)
            second.kill()
            assert stopped.wait(30)
        finally:
            stopped.set()
            for worker in (first, second):
                worker.kill()
                worker.wait()
