"""What the watchdog costs: its share of a step, and the store's traffic as the ranks grow."""

import threading
import time
from collections.abc import Callable

import psutil
import torch.distributed as dist
from cluster import make_accelerator, run_ranks
from network import Hosts
from speed import make_case
from timing import TrainingLoop

from accelerate.comm_hooks.features.bench.workload import gpt_workload
from accelerate.comm_hooks.features.watchdog.connection import Connection
from accelerate.comm_hooks.features.watchdog.drift import Comparer
from accelerate.comm_hooks.features.watchdog.heartbeat import Heartbeat
from accelerate.comm_hooks.features.watchdog.monitor import Monitor
from accelerate.comm_hooks.features.watchdog.roll_call import Beat


STEPS = 500
SIMULATED_RANKS = (8, 64)
_TRAFFIC_SECONDS = 10


def _background_seconds() -> float:
    """The CPU time of the watchdog's two threads."""
    threads = [each for each in threading.enumerate() if each.name in ("comm-hook-monitor", "comm-hook-heartbeat")]
    assert len(threads) == 2
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident or 0)) for each in threads)


def shares_of_training() -> dict[str, float]:
    """
    The watchdog's CPU time over the time of the steps. It is far below the noise between two runs, so it is counted
    where it is spent, and as if it all held the training thread up.
    """
    spent = {"hooks": 0.0, "hashing": 0.0}

    def timed(function: Callable, name: str) -> Callable:
        def call(*arguments: object, **keywords: object) -> None:
            start = time.thread_time()
            function(*arguments, **keywords)
            spent[name] += time.thread_time() - start

        return call

    for owner, name in ((Comparer, "_before_forward"), (Comparer, "before_step"), (Monitor, "after_step")):
        setattr(owner, name, timed(getattr(owner, name), "hooks"))
    Comparer._take = timed(Comparer._take, "hashing")  # type: ignore[method-assign]
    run = TrainingLoop(make_case("int4"), gpt_workload(), make_accelerator)
    before = _background_seconds()
    seconds = sum(run.step() for _ in range(STEPS))
    return {
        "step_ms": 1000 * seconds / STEPS,
        "threads": (_background_seconds() - before) / seconds,
        "hooks": (spent["hooks"] - spent["hashing"]) / seconds,
        "hashing": spent["hashing"] / seconds,
        "one_hash_ms": 1000 * spent["hashing"] / STEPS.bit_length(),
    }


def _loopback_rate() -> float:
    start, before = time.monotonic(), psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    time.sleep(_TRAFFIC_SECONDS)
    return (psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before) / (time.monotonic() - start)


def _traffic_of(size: int) -> dict[str, float]:
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    beat = Beat("a-machine", step=1000, place="/home/someone/project/train.py, line 100", waits=True)
    ranks = [Heartbeat(Connection("127.0.0.1", server.port, 20), rank, size, lambda: beat) for rank in range(size)]
    training = _loopback_rate()
    for each in ranks:
        each.listen_seconds = 2.5
    stalled = _loopback_rate()
    assert all(each.findings.text for each in ranks)
    for each in ranks:
        each.stop()
    return {"training": training / size, "stalled": stalled / size}


def store_traffic() -> dict[int, dict[str, float]]:
    """
    Bytes a second for each rank, both ways and with headers: while training, and while every rank asks for roll calls.
    Each simulated rank is a real heartbeat with its own connection, on a loopback interface that nothing else uses.
    """
    return {size: _traffic_of(size) for size in SIMULATED_RANKS} if dist.get_rank() == 0 else {}


def measure_watchdog(hosts: Hosts) -> dict:
    hosts.shape(None)
    return {"shares": run_ranks(hosts, shares_of_training), "store_bytes": run_ranks(hosts, store_traffic)}
