"""What the fork costs besides its hooks: keeping `comm_stats`, the report, and `import accelerate`."""

import compileall
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import median, quantiles

from cluster import make_accelerator, run_ranks
from network import Hosts
from speed import make_case
from timing import Case, TrainingLoop

from accelerate.comm_hooks.averaging.error_sample import ErrorSample
from accelerate.comm_hooks.features.bench.workload import HEAD_WIDTH, SIZES, gpt_workload
from accelerate.comm_hooks.runtime.stats import Stats
from fork.assemble import assemble
from fork.base import Base


_REPORT_PAIRS = 7


def stats_share() -> float:
    """The time inside the code that keeps `comm_stats`, over that of 32 steps, one of which samples the error."""
    spent = [0.0]

    def timed(function: Callable) -> Callable:
        def call(*arguments: object, **keywords: object) -> object:
            start = time.thread_time()
            result = function(*arguments, **keywords)
            spent[0] += time.thread_time() - start
            return result

        return call

    counting = "count_bytes count_plain end_step add_wait take_waits add_error_sample totals"
    for owner, names in ((Stats, counting), (ErrorSample, "__init__ compare")):
        for name in names.split():
            setattr(owner, name, timed(getattr(owner, name)))
    run = TrainingLoop(make_case("int4"), gpt_workload(), make_accelerator)
    for _ in range(16):
        run.step()
    spent[0] = 0.0
    seconds = sum(run.step() for _ in range(32))
    return spent[0] / seconds


def step_seconds(reports: bool, width: int, steps: int) -> float:
    """The median under plain DDP."""
    run = TrainingLoop(Case("no", {"comm_report": reports}), gpt_workload(width), make_accelerator)
    with redirect_stdout(StringIO()):
        return median(run.step() for _ in range(steps))


def report_cost(hosts: Hosts) -> dict[str, float]:
    """
    Milliseconds. The report's work goes by the number of tensors and steps, so it is timed on a narrow copy of the
    reference model, whose step is short enough to show it.
    """

    def time_ms(*arguments: object) -> float:
        return 1000 * run_ranks(hosts, step_seconds, *arguments)  # type: ignore[operator]

    extra = [time_ms(True, HEAD_WIDTH, 200) - time_ms(False, HEAD_WIDTH, 200) for _ in range(_REPORT_PAIRS)]
    low, middle, high = quantiles(extra)
    return {"adds": middle, "spread": high - low, "reference_step": time_ms(False, SIZES["width"], 30)}


# Each import runs in a fork of a process that has torch already, whose time would drown the difference.
# As in `timeit`, the collector is off: where its one full pass over torch's objects falls is chance.
_TIME_IMPORTS = """
import gc, os, sys, time

def report(name):
    start = time.perf_counter()
    module = __import__(name)
    print(1000 * (time.perf_counter() - start), flush=True)
    return module

gc.disable()
report("torch")
for folder in sys.argv[1:]:
    if not os.fork():
        sys.path.insert(0, folder)
        os._exit(not report("accelerate").__file__.startswith(folder))
    assert os.wait()[1] == 0
"""
_IMPORT_PAIRS = 60


def import_times() -> dict[str, float]:
    """Milliseconds. Stock and the fork take turns, from copies in one folder."""
    base = Base.pinned()
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(base.wheel) as wheel:
        copies = [Path(folder, "base"), Path(folder, "fork")]
        wheel.extractall(copies[0])
        assemble(base, copies[1])
        # An installed package has its bytecode.
        compileall.compile_dir(folder, quiet=1)
        printed = subprocess.check_output([sys.executable, "-c", _TIME_IMPORTS, *copies * _IMPORT_PAIRS])
    torch_ms, *times = map(float, printed.split())
    stock, fork = times[::2], times[1::2]
    low, extra, high = quantiles(ours - theirs for theirs, ours in zip(stock, fork))
    return {"torch": torch_ms, "then_stock": median(stock), "fork_adds": extra, "spread": high - low}


def measure_overhead(hosts: Hosts) -> dict:
    hosts.shape(None)
    return {"import_ms": import_times(), "stats_share": run_ranks(hosts, stats_share), "report_ms": report_cost(hosts)}
