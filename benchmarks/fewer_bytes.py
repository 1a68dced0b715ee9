"""What saves bytes beyond a step's gradients: a sharded optimizer's updates, start-up, and local steps."""

import contextlib
import io
from statistics import median

import torch
import torch.distributed as dist
from cluster import make_accelerator, run_ranks
from codec_speed import WIDTHS
from loss import SHARDED_WEIGHTS
from memory import EAGER_MALLOC, peak_of
from network import Hosts, sent_bytes, shape, two_hosts
from speed import make_case, time_cases
from timing import TrainingLoop

from accelerate.comm_hooks.features.bench.link import largest, seconds_of
from accelerate.comm_hooks.features.bench.workload import gpt_workload


ROUND_TRIP_MS = 20
_CPU = torch.device("cpu")


def _extra_memory(hosts: Hosts, names: list[str]) -> dict[str, float]:
    """The peak of each case over that of the first, in gradients. A peak is the median of three runs."""

    def peak(name: str) -> float:
        runs = (run_ranks(hosts, peak_of, name, WIDTHS["reference"], environment=EAGER_MALLOC) for _ in range(3))
        return median(run["peak"] / run["gradients"] for run in runs)

    hosts.shape(None)
    plain = peak(names[0])
    return {name: peak(name) - plain for name in names[1:]}


def measure_sharded_weights(hosts: Hosts) -> dict:
    """Memory is over that of the same sharding with no hook."""
    memory = {name: _extra_memory(hosts, [name.partition("+")[0], name])[name] for name in SHARDED_WEIGHTS}
    hosts.shape(100)
    return {"speed": run_ranks(hosts, time_cases, ["no", *SHARDED_WEIGHTS], 12), "extra_memory": memory}


def time_prepare(rounds: int) -> dict:
    """Of the reference model, which every rank holds. A first `prepare` has loaded the kernels."""

    def once(fields: dict) -> tuple[float, int]:
        torch.manual_seed(0)
        module, accelerator = gpt_workload()(_CPU)[0], make_accelerator(fields)
        before = torch.cat([parameter.flatten() for parameter in module.parameters()])
        dist.barrier()
        sent = sent_bytes()
        seconds = largest([seconds_of(lambda: accelerator.prepare(module), _CPU)], _CPU)[0]
        assert torch.equal(before, torch.cat([parameter.flatten() for parameter in module.parameters()]))
        return 1000 * seconds, sent_bytes() - sent

    with contextlib.redirect_stdout(io.StringIO()):
        once({"comm_hook": "int4"})
        runs = [{name: once({"comm_hook": name}) for name in ("no", "int4")} for _ in range(rounds)]
    return {name: dict(zip(("ms", "bytes"), map(median, zip(*(run[name] for run in runs))))) for name in runs[0]}


def measure_start_up(hosts: Hosts) -> dict:
    results = {}
    for mbit, rounds in ((100, 1), (None, 5)):
        hosts.shape(mbit)
        results[str(mbit or "unshaped")] = run_ranks(hosts, time_prepare, rounds)
    return results


def time_periods(steps: dict[str, int], rounds: int, mbit: int = 100) -> dict:
    """By case, the mean time and bytes of so many steps, as the median of `rounds`. Cases take a step each in turn."""
    shape(None)
    with contextlib.redirect_stdout(io.StringIO()):
        loops = {name: TrainingLoop(make_case(name), gpt_workload(), make_accelerator) for name in steps}
    runs: dict[str, list] = {name: [] for name in steps}
    for loop in loops.values():
        for _ in range(2):
            loop.step()
    shape(mbit)
    for _ in range(rounds):
        totals = {name: torch.zeros(2, dtype=torch.float64) for name in steps}
        for name in (name for step in range(max(steps.values())) for name in steps if step < steps[name]):
            dist.barrier()
            sent = sent_bytes()
            totals[name] += torch.tensor([1000 * loops[name].step(), sent_bytes() - sent])
        for name, total in totals.items():
            runs[name].append(largest((total / steps[name]).tolist(), _CPU))
    return {name: dict(zip(("step_ms", "bytes_per_step"), map(median, zip(*own)))) for name, own in runs.items()}


def measure_local_steps(hosts: Hosts) -> dict:
    cases = ["int4 every 16", "int4 every 16 start_localSGD_iter=auto", "int4 every 16 outer_momentum=0"]
    results: dict = {"extra_memory": _extra_memory(hosts, ["no", *cases])}
    for mbit, more in ((100, {"no": 1, "int4 every 4": 16}), (20, {})):
        results[str(mbit)] = run_ranks(hosts, time_periods, {"floor": 16, "int4 every 16": 16, **more}, 3, mbit)
    return results


def measure_latency() -> dict:
    steps = {"no": 1, "torch_fp16": 1, "int4": 8, "floor": 16, "int4 every 16": 16}
    with two_hosts(ROUND_TRIP_MS) as hosts:
        return run_ranks(hosts, time_periods, steps, 3)
