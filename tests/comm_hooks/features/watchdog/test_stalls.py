"""Real stalls, kills and cut links, and long waits that are none of these."""

import signal
import time

import pytest
import torch
import torch.distributed as dist

from accelerate import Accelerator, PartialState
from accelerate.comm_hooks.features.watchdog import monitor
from accelerate.comm_hooks.features.watchdog.entry import _watchdog

from .cluster import Cluster
from .scripts import NO_HOOK, SLEEP_LINE, die, fail, launch, leave, pause, sleep, train


pytestmark = pytest.mark.slow
FP16 = {"comm_hook": "fp16"}
# Long enough that ranks which share a busy machine do not wait that long by chance.
TIMEOUT = {"stall_timeout": 5}
ASLEEP = rf"rank 1 on right is busy after step 5 at \S+scripts\.py, line {SLEEP_LINE}"


@pytest.mark.parametrize(
    "kind, fields",
    [("attach", FP16), ("DDP", {}), ("FSDP2", FP16)],
    ids=["in_a_hook", "in_plain_ddp", "in_fsdp2"],
)
def test_a_stalled_rank_is_named_and_the_job_ends_everywhere(kind, fields, tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_ranks(train, fields | TIMEOUT, {1: sleep}, kind)
        cluster.expect(0, f"Rank 0 has waited 5 seconds for other ranks:\n  {ASLEEP}")
        for machine in (0, 1):
            cluster.expect(machine, f"Ending the job.*{ASLEEP}")
            assert cluster.status(machine) == 1


def receive():
    work = dist.irecv(torch.zeros(1), 1)
    work.wait()


def barrier_after_freeing_memory():
    """Trainer frees memory before it prepares its model."""
    accelerator = Accelerator(cpu=True, comm_hook=FP16 | TIMEOUT)
    accelerator.free_memory()
    accelerator.wait_for_everyone() if accelerator.is_main_process else sleep()


@pytest.mark.parametrize(
    "script",
    [
        (train, TIMEOUT, {0: receive, 1: sleep}),
        (train, TIMEOUT, {0: dist.new_group, 1: sleep}),
        (barrier_after_freeing_memory,),
    ],
    ids=["irecv", "new_group", "free_memory"],
)
def test_so_it_is_wherever_the_script_waits(script, tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_ranks(*script)
        cluster.expect(0, rf"Ending the job.*rank 1 on right is busy after step \d at \S+, line {SLEEP_LINE}")


def wait_before_there_is_an_accelerator():
    monitor.PATIENCE_SECONDS = 4
    state = PartialState()
    with state.main_process_first():
        if state.is_main_process:
            pause()
    print("TRAINED")


def test_without_a_timeout_a_wait_is_told_once_and_goes_on(tmp_path):
    with Cluster(tmp_path, 3) as cluster:
        cluster.start_ranks(wait_before_there_is_an_accelerator, ACCELERATE_DDP_COMM_HOOK="fp16")
        for machine in (1, 2):
            cluster.expect(machine, r"other ranks:\n  rank 0 on left is busy after step 0 at \S+scripts.py.*\n  Rank")
        time.sleep(2)
        (tmp_path / "go").touch()
        assert [cluster.status(machine) for machine in range(3)] == [0, 0, 0]
        assert [cluster.log(machine).count("has waited") for machine in range(3)] == [0, 1, 1]


def test_ranks_in_different_collectives_are_all_shown(tmp_path):
    """As when one has run out of batches."""
    with Cluster(tmp_path) as cluster:
        cluster.start_ranks(train, FP16 | TIMEOUT, {1: dist.barrier})
        cluster.expect(0, r"rank 0 on left is waiting.*rank 1 on right is waiting.*barrier.*different collectives")
        assert cluster.status(0) == cluster.status(1) == 1


@pytest.mark.parametrize("victim", [0, 1])
def test_a_machine_that_loses_power_is_named(victim, tmp_path):
    survivor = 1 - victim
    with Cluster(tmp_path) as cluster:
        cluster.start_ranks(train, FP16 | TIMEOUT, {0: pause, 1: pause})
        cluster.expect(0, "PAUSED"), cluster.expect(1, "PAUSED")
        cluster.plug(victim, False)
        cluster.signal(victim, signal.SIGKILL)
        (tmp_path / "go").touch()
        cluster.expect(survivor, rf"Ending the job.*rank {victim} on {('left', 'right')[victim]} no longer answers")
        assert cluster.status(survivor) == 1


def test_the_launcher_ends_a_rank_that_is_frozen(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start(0, launch, 0, "--ddp_stall_timeout 10")
        cluster.start(1, launch, 1, "--ddp_stall_timeout 10", FREEZES=1)
        cluster.expect(0, "Ending the job.*rank 1 on right no longer answers")
        assert cluster.status(0) == cluster.status(1) == 1 and "Killed process" in cluster.log(1)


def test_an_elastic_launcher_ends_although_the_main_machine_has_lost_power(tmp_path):
    flags = "--ddp_stall_timeout 10 --rdzv_backend c10d"
    with Cluster(tmp_path) as cluster:
        cluster.start(0, launch, 0, flags, SLEEPS=1)
        cluster.start(1, launch, 1, flags)
        cluster.expect(0, "ASLEEP")
        cluster.plug(0, False)
        cluster.signal(0, signal.SIGKILL)
        cluster.expect(1, "Ending the job.*the launcher is stuck")
        assert cluster.status(1) == 1


def test_a_link_that_returns_in_time_loses_nothing(tmp_path):
    """The cut outlasts the patience, so both sides speak. The heartbeat must work again afterwards."""
    with Cluster(tmp_path) as cluster:
        cluster.start_ranks(train_then_stall)
        cluster.expect(0, "PAUSED"), cluster.expect(1, "PAUSED")
        cluster.plug(1, False)
        (tmp_path / "go").touch()
        cluster.expect(0, "rank 1 on right no longer answers"), cluster.expect(1, "rank 0 on left no longer answers")
        cluster.plug(1, True)
        cluster.expect(1, "TRAINED"), cluster.expect(0, "TRAINED.*rank 1 on right is busy after step 10")


def train_then_stall():
    owner = Accelerator(cpu=True, comm_hook=FP16 | {"stall_timeout": 80})
    train(FP16 | {"stall_timeout": 80}, {0: pause, 1: pause}, patience=3)
    # Long enough for TCP to send the heartbeat's lost packets again.
    while not monitor_answers():
        time.sleep(0.1)
    owner.wait_for_everyone()
    owner.wait_for_everyone() if owner.is_main_process else sleep()


def monitor_answers():
    return _watchdog().monitor.heartbeat.silent_seconds < 0


@pytest.mark.parametrize(
    "kind, fields, mishap, words",
    [
        ("DDP", FP16, die, "hook failed because of other ranks:\n  rank 2 on third no longer answers"),
        ("DDP", FP16, leave, "hook failed because of other ranks:\n  rank 2 on third has ended after step 5"),
        (
            "DDP",
            NO_HOOK,
            fail,
            "ranks:\n  rank 2 on third has failed with ValueError: 'a bad batch' after step 5",
        ),
        ("FSDP2", FP16, die, "other ranks:\n  rank 2 on third no longer answers"),
    ],
    ids=["killed", "ended", "failed", "FSDP2"],
)
def test_an_error_names_the_rank_that_has_gone(kind, fields, mishap, words, tmp_path):
    with Cluster(tmp_path, 3) as cluster:
        cluster.start_ranks(train, fields, {2: mishap}, kind)
        for machine in (0, 1):
            assert cluster.status(machine) == 1
            assert words in (log := cluster.log(machine)) and "failed on rank" not in log, log
            assert "rank 0 on" not in log and "rank 1 on" not in log, log


def test_an_error_names_the_main_rank_when_the_store_goes_with_it(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_ranks(train, FP16, {0: die})
        cluster.expect(1, "failed because of other ranks:\n  rank 0 on left has ended")


def be_busy_in_every_way():
    """Each stage outlasts the timeout on both ranks."""
    rank, seconds = dist.get_rank(), TIMEOUT["stall_timeout"] + 1
    # Rank 0 has an unfinished collective, but does not wait for it.
    work = dist.all_reduce(torch.ones(1), async_op=True) if rank == 0 else None
    time.sleep(seconds)
    work.wait() if work else dist.all_reduce(torch.ones(1))
    # Rank 0 is in one line and waits at every look, but never for long.
    for _ in range(seconds):
        time.sleep(rank)
        dist.barrier()
    # At 8 Mbit/s, a megabyte takes a second.
    dist.broadcast(torch.zeros((seconds + 2) * 10**6, dtype=torch.uint8), 0)


def train_and_linger(fields, mishaps):
    """Rank 0 exits, and takes the store with it, long before rank 1."""
    accelerator = Accelerator(cpu=True, comm_hook=fields)
    train(fields, mishaps)
    time.sleep(2 * accelerator.process_index)


def test_busy_ranks_and_slow_transfers_raise_no_alarm(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.slow_down(8)
        cluster.start_ranks(train_and_linger, FP16 | TIMEOUT, dict.fromkeys((0, 1), be_busy_in_every_way))
        cluster.assert_healthy()


def test_a_job_that_is_suspended_as_a_whole_goes_on(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_ranks(train, FP16 | {"stall_timeout": 8}, {1: pause})
        cluster.expect(1, "PAUSED")
        time.sleep(1)
        for number, seconds in ((signal.SIGSTOP, 8), (signal.SIGCONT, 0.5)):
            cluster.signal(0, number), cluster.signal(1, number), time.sleep(seconds)
        (tmp_path / "go").touch()
        cluster.assert_healthy()
