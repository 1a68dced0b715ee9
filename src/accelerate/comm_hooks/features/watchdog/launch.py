"""
The stall watchdog's entry points before a process group exists, for `accelerate launch` and for each rank.

They choose gloo's network interface, and report machines that do not join the job. Without a `ddp_*` setting, such as
`ddp_comm_hook`, they do nothing.
"""

import argparse
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from ....utils.environment import get_cpu_distributed_information
from ...config.environment import read_environment
from ...config.settings import PYTHON, Settings
from ...runtime.lifetime import at_exit
from .interface import choose_gloo_interface, has_one_machine
from .start import Member, StartWatch
from .workers import end_blocked_launcher, end_frozen_workers, workers


_start_watch: StartWatch | None = None


def is_enabled(settings: Settings | None = None) -> bool:
    """
    Returns whether the stall watchdog should run, which depends on the job's communication settings.

    It runs if they choose a communication hook or other compression, turn on a feature such as `sync_every` or
    `stall_timeout`, or set `bucket_cap_mb` outside Python. A `bucket_cap_mb` that was passed in Python does not count,
    because upstream accelerate accepts that too. If `settings` is `None`, the settings are read from the environment,
    and invalid ones give `False`.
    """
    try:
        settings = settings or Settings.from_layers(read_environment(os.environ))
    except ValueError:
        # Invalid settings are ignored here, because `Accelerator` and `attach` report them on every rank.
        return False
    return settings.compresses or bool(settings.fields) or settings.sources.get("bucket_cap_mb", PYTHON) != PYTHON


def _main_address() -> tuple[str, int] | None:
    """Returns the host and port of the main machine from `MASTER_ADDR` and `MASTER_PORT`, or `None`."""
    with suppress(KeyError, ValueError):
        return os.environ["MASTER_ADDR"], int(os.environ.get("MASTER_PORT") or 29500)
    return None


def choose_interface(settings: Settings | None = None) -> None:
    """
    Makes gloo use the network interface that reaches `MASTER_ADDR`, if `settings` enable the stall watchdog.

    With `None`, the settings are read from the environment. A `GLOO_SOCKET_IFNAME` that the user has set is kept, and
    a job on one machine is left alone. In a launched process, `import accelerate` already calls this function, because
    the script may open the process group itself.
    """
    if is_enabled(settings) and (address := _main_address()):
        choose_gloo_interface(*address)


def before_process_group(settings: Settings | None = None) -> None:
    """
    Chooses gloo's network interface and, on several machines, starts a thread that reports ranks that do not join.

    Each rank calls this function just before it opens the default process group. The function does not block, and does
    nothing if that group exists already, or if `settings` do not enable the stall watchdog. With `None`, the settings
    are read from the environment.
    """
    global _start_watch
    if not dist.is_available() or dist.is_initialized() or not is_enabled(settings):
        return
    choose_interface(settings)
    own, address = get_cpu_distributed_information(), _main_address()
    if address and own.world_size > 1 and not has_one_machine() and _start_watch is None:
        # torchrun numbers the ranks itself, and may do so differently after a restart.
        is_numbered_by_user = "TORCHELASTIC_RUN_ID" not in os.environ
        member = Member("rank", own.rank, own.world_size, *address, is_numbered_by_user)
        _start_watch = StartWatch(member, dist.is_initialized)
        at_exit(_start_watch.stop, priority=3)


@contextmanager
def watching_launch(args: argparse.Namespace) -> Iterator[None]:
    """
    Runs a thread in the launcher that reports machines that do not join, and kills frozen ranks of a stalled job.

    `accelerate launch` runs torchrun inside this context, after it has put the ranks' variables in the environment.
    `args` are that command's arguments. No thread starts unless the environment enables the stall watchdog, the job
    has several machines and a `main_process_ip`, and the rendezvous backend is `static` or `c10d`.
    """
    has_peers = is_enabled() and args.num_machines > 1 and args.main_process_ip
    # torch's other rendezvous backends have no store at the main address.
    if not has_peers or (backend := args.rdzv_backend or "static") not in ("static", "c10d"):
        yield
        return
    address = str(args.main_process_ip), int(args.main_process_port)
    member = Member("machine_rank", int(args.machine_rank), args.num_machines, *address, backend == "static")
    watch = StartWatch(member, lambda: bool(workers()), end_frozen_workers)
    stopped = threading.Event()
    if member.is_elastic_launcher:
        threading.Thread(target=end_blocked_launcher, args=[stopped], name="comm-hook-launcher", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
        watch.stop()
