"""Two machines of four ranks: what crosses the link between them, the step on a slow one, and peak memory."""

import math

from cluster import make_accelerator, run_ranks
from codec_speed import WIDTHS
from memory import EAGER_MALLOC, peak_of
from network import Hosts, sent_bytes
from speed import make_case, time_cases
from timing import Measurement, take_turns

from accelerate.comm_hooks.features.bench.workload import gpt_workload


NODES, RANKS = 2, 8
NAMES = ("fp16", "int8", "int4", "int2", "int1", "power_sgd", "shard_optimizer", "shard_gradients")
# Mbit/s, with what is timed there. Eight ranks share this machine's cores, so only a very slow link bounds a step.
LINKS = {20: ["floor", "int4", "int4/flat"], 5: ["floor", "power_sgd", "power_sgd/flat"]}
# Width, layers, and sequences a rank.
_SIZES = (384, 6, 1)


def bytes_that_leave(names: list[str]) -> dict:
    """By the interface's count, and by `comm_stats` times the ranks of a machine."""
    results = {}
    for name in names:
        (row,) = take_turns(
            [Measurement(make_case(name), gpt_workload(*_SIZES), make_accelerator, sent_bytes)], 8, math.inf
        )
        assert row["bytes_between_nodes"] is not None, row
        results[name] = {
            "interface": row["bytes_per_step"],
            "counted": row["bytes_between_nodes"] * RANKS / NODES,
            "gradient_error": row["gradient_error"],
        }
    return results


def measure_machine_bytes(hosts: Hosts) -> dict:
    hosts.shape(None)
    names = ["no", *NAMES, *(f"{name}/flat" for name in NAMES)]
    return run_ranks(hosts, bytes_that_leave, names, ranks=RANKS, nodes=NODES)


def measure_machine_speed(hosts: Hosts) -> dict:
    results = {}
    for mbit, names in LINKS.items():
        hosts.shape(None)
        rows = run_ranks(hosts, time_cases, names, 5, 15, _SIZES, mbit, ranks=RANKS, nodes=NODES)
        results[str(mbit)] = {name: row["step_ms"] for name, row in rows.items()}
    return results


def measure_machine_memory(hosts: Hosts) -> dict:
    """The extra memory over the gradients' size."""
    hosts.shape(None)
    runs = {
        name: run_ranks(hosts, peak_of, name, WIDTHS["reference"], ranks=RANKS, nodes=NODES, environment=EAGER_MALLOC)
        for name in ("no", "fp16", "int8", "int4", "int2", "int4/int8")
    }
    plain = runs.pop("no")
    return {name: (run["peak"] - plain["peak"]) / run["gradients"] for name, run in runs.items()}
