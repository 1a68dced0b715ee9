"""Holds the measured figures against the project's targets."""

from collections.abc import Callable, Iterable, Iterator
from statistics import mean

from estimate import BITS, copies_in_a_ring
from loss import INT_HOOKS, SHARDED_WEIGHTS, WORKLOADS, excess_loss, steps_to_plain_loss
from machines import NODES, RANKS
from sharded_model import BOTH


# What is measured, its value, and the bound: ">=" or "<=" a number.
Target = tuple[str, float, str, float]


def _speed(speed: dict) -> Iterator[Target]:
    slow, fast = ({name: row["step_ms"] for name, row in speed[link].items()} for link in ("100", "1000"))
    sent = {name: row["bytes_per_step"] for name, row in speed["1000"].items()}
    for link, times in (("100 Mbit/s", slow), ("1 Gbit/s", fast)):
        yield f"{link}: fp16's step over that of torch's hook", times["fp16"] / times["torch_fp16"], "<=", 1.03
    yield "100 Mbit/s: power_sgd's speed over torch's", slow["torch_power_sgd"] / slow["power_sgd"], ">=", 1.3
    yield "100 Mbit/s: power_sgd's step over the floor", slow["power_sgd"] / slow["floor"], "<=", 1.2
    for hook, faster in zip(INT_HOOKS, (1.9, 3.3, 5)):
        yield f"100 Mbit/s: {hook}'s speed over torch's FP16", slow["torch_fp16"] / slow[hook], ">=", faster
    yield "100 Mbit/s: int1's step over the floor", slow["int1"] / slow["floor"], "<=", 1.15
    for hook, fewer in zip(INT_HOOKS, (1.9, 3.6, 6.5, 12)):
        yield f"torch's FP16 bytes over {hook}'s", sent["torch_fp16"] / sent[hook], ">=", fewer
    yield "1 Gbit/s: int8's speed over torch's FP16", fast["torch_fp16"] / fast["int8"], ">=", 1.1
    for hook, bound in zip(INT_HOOKS[1:], (1.1, 1.15, 1.15)):
        yield f"1 Gbit/s: {hook}'s step over the floor", fast[hook] / fast["floor"], "<=", bound
    for link, times in (("100 Mbit/s", slow), ("1 Gbit/s", fast)):
        best = min(times[name] for name in ("no", "bf16", "int8", "int4"))
        yield f"{link}: auto's step over the best candidate's", times["auto"] / best, "<=", 1.1
    yield _counted_bytes(speed["1000"])


def _counted_bytes(rows: dict) -> Target:
    ratios = (
        row["stats"]["bytes_sent"] / row["steps"] / row["bytes_per_step"] for row in rows.values() if row["stats"]
    )
    return "comm_stats' bytes off the interface's, worst", max(abs(ratio - 1) for ratio in ratios), "<=", 0.05


def _sharding(rows: dict) -> Iterator[Target]:
    times, sent = ({name: row[key] for name, row in rows.items()} for key in ("step_ms", "bytes_per_step"))
    for name, faster in (("shard_gradients", 1.5), ("shard_optimizer", 1.1)):
        yield f"1 Gbit/s: speed of {name} over torch's ZeRO", times["torch_zero"] / times[name], ">=", faster
    yield "1 Gbit/s: speed of shard_gradients over plain DDP", times["no"] / times["shard_gradients"], ">=", 1
    yield "bytes of shard_gradients over plain DDP's", sent["shard_gradients"] / sent["no"], "<=", 1.03
    yield _counted_bytes(rows)


def _fast_link(rows: dict) -> Iterator[Target]:
    yield "unshaped: auto's step over plain DDP's", rows["auto"]["step_ms"] / rows["no"]["step_ms"], "<=", 1.03


def _casts(times: dict) -> Iterator[Target]:
    yield "1 Gbit/s: fp16's step over bf16's", times["fp16"] / times["bf16"], "<=", 1.03


def _all_reduce(sizes: dict) -> Iterator[Target]:
    for size, bound in (("4 kB", 1.15), ("16 MB", 1.0)):
        yield f"all_reduce of {size} under int4 over torch's", sizes[size]["int4"] / sizes[size]["torch"], "<=", bound


def _lora_step(times: dict) -> Iterator[Target]:
    yield "400 LoRA matrices: int4's step over plain DDP's", times["int4"] / times["no"], "<=", 1.05


def _host(layouts: dict) -> Iterator[Target]:
    bounds = {"fp16": 1.5, "int4": 2.0, "shard_gradients": 6.0, "shard_gradients_bfloat16": 6.0}
    for name, bound in bounds.items():
        yield f"8 ranks: the host's milliseconds under {name}", layouts["8"][name], "<=", bound
    yield "2 x 8 ranks: the host's milliseconds under int4", layouts["2x8"]["int4"], "<=", 3.0


def _codecs(sizes: dict) -> Iterator[Target]:
    for hook in INT_HOOKS:
        small, large = (own[f"{hook} numba encode"] + own[f"{hook} numba decode"] for own in sizes.values())
        yield f"{hook}'s time an element alone, ten times over reference", large / small, "<=", 1.1


def _memory(memory: dict) -> Iterator[Target]:
    for size, extra in memory["extra_over_gradients"].items():
        for hook in (hook for hook in extra if hook != "no"):
            bound = 0.4 if hook in INT_HOOKS else 1.3 if "power" in hook else 0.6
            yield f"{size}: {hook}'s extra memory over the gradients", extra[hook], "<=", bound
    for hook, times in memory["codec_ns_per_element"].items():
        yield f"{hook}'s time an element, ten times over reference", times["ten_times"] / times["reference"], "<=", 1.1
    worst = max(share for shares in memory["state_over_even_share"].values() for share in shares.values())
    yield "optimizer state over an even share, worst", worst, "<=", 1.05


def _loss(workload: str, results: dict) -> Iterator[Target]:
    hooks = results[workload]
    bounds = (0.3, 0.5, 1, 2) if WORKLOADS[workload].ranks == 2 else (0.3, 0.5, 1.5, 3)
    limits = dict(zip(INT_HOOKS, bounds)) | dict(zip(SHARDED_WEIGHTS, (0.5, 1)))
    for hook, bound in limits.items() if "no" in hooks and workload != "gpt_muon" else ():
        if hook not in hooks:
            continue
        excess, error = excess_loss(hooks, hook)
        yield f"{workload}: {hook}'s loss over no hook, % +- {error:.2f}", excess, "<=", bound
    for hook in INT_HOOKS[1:] if workload == "gpt_2_by_2" else ():
        excess, error = excess_loss(hooks, hook, results["gpt_4_ranks"][hook])
        yield f"{workload}: {hook}'s loss over four flat ranks', % +- {error:.2f}", excess, "<=", 0


def _machine_bytes(rows: dict) -> Iterator[Target]:
    share = {name: row["interface"] / rows["no"]["interface"] for name, row in rows.items()}
    for name, bound in {"fp16": 0.31, "int8": 0.16, "int4": 0.09, "int2": 0.055, "shard_gradients": 0.6}.items():
        yield f"2 x 4 ranks: {name}'s bytes between machines over plain DDP's", share[name], "<=", bound
    estimate = {hook: bits * copies_in_a_ring(RANKS if hook == "no" else NODES) for hook, bits in BITS.items()}
    worst = max(abs(estimate[hook] / estimate["no"] / share[hook] - 1) for hook in BITS)
    yield "2 x 4 ranks: the estimate's bytes off the interface's, worst", worst, "<=", 0.1


def _machine_speed(links: dict) -> Iterator[Target]:
    yield "2 x 4 ranks: int4's speed over one level's", links["20"]["int4/flat"] / links["20"]["int4"], ">=", 3


def _machine_memory(extra: dict) -> Iterator[Target]:
    yield "2 x 4 ranks: extra memory over the gradients, worst", max(extra.values()), "<=", 0.5


def _fsdp2_speed(links: dict) -> Iterator[Target]:
    rows = links["100"]
    for name, fewer, faster in (("int4", 1.8, 1.6), (BOTH, 5.5, 4)):
        sent, time = (rows["no"][key] / rows[name][key] for key in ("bytes_per_step", "step_ms"))
        yield f"FSDP2: plain bytes over {name}'s", sent, ">=", fewer
        yield f"FSDP2 at 100 Mbit/s: {name}'s speed over plain", time, ">=", faster


def _fsdp2_memory(extra: dict) -> Iterator[Target]:
    for layers, cases in extra.items():
        yield f"FSDP2, {layers} layers: extra memory in units, worst", max(cases.values()), "<=", 1


def _fsdp2_loss(cases: dict) -> Iterator[Target]:
    for name, bound in (("int4", 0.5), (BOTH, 1)):
        excess, error = excess_loss(cases, name)
        yield f"FSDP2: {name}'s loss over plain, % +- {error:.2f}", excess, "<=", bound


def _hsdp(found: dict) -> Iterator[Target]:
    plain, ours = (row["bytes_per_step"] for row in found["speed"].values())
    yield "HSDP: int4's bytes between machines over plain", ours / plain, "<=", 0.16
    yield "HSDP: extra memory over the gradients", found["extra_memory"], "<=", 0.4


def _hsdp_loss(cases: dict) -> Iterator[Target]:
    excess, error = excess_loss(cases, "int4")
    yield f"HSDP: int4's loss over plain, % +- {error:.2f}", excess, "<=", 0.5


def _sharded_weights(found: dict) -> Iterator[Target]:
    rows = found["speed"]
    for name, share, faster in zip(SHARDED_WEIGHTS, (0.29, 0.16), (3, 4.5)):
        yield (
            f"{name}: bytes over plain DDP's",
            rows[name]["bytes_per_step"] / rows["no"]["bytes_per_step"],
            "<=",
            share,
        )
        yield f"{name}: speed at 100 Mbit/s", rows["no"]["step_ms"] / rows[name]["step_ms"], ">=", faster
        yield f"{name}: extra memory over the gradients", found["extra_memory"][name], "<=", 0.4


def _start_up(links: dict) -> Iterator[Target]:
    yield "bytes of prepare over plain DDP's", links["100"]["int4"]["bytes"] / links["100"]["no"]["bytes"], "<=", 0.01


def _over_floor(rows: dict, period: int) -> float:
    return rows[f"int4 every {period}"]["step_ms"] / rows["floor"]["step_ms"]


def _local_steps(found: dict) -> Iterator[Target]:
    for mbit, period, bound in ((100, 16, 1.1), (20, 16, 1.2), (100, 4, 1.2)):
        what = f"{mbit} Mbit/s, sync_every={period}: mean step over the floor"
        yield what, _over_floor(found[str(mbit)], period), "<=", bound
    plain, own = (found["100"][name]["bytes_per_step"] for name in ("no", "int4 every 16"))
    yield "sync_every=16: plain DDP's bytes over its own", plain / own, ">=", 100
    for name, extra in found["extra_memory"].items():
        yield f"{name}: extra memory", extra, "<=", 1.4 if "momentum" in name else 1.7


def _latency(rows: dict) -> Iterator[Target]:
    yield "round trip of 20 ms, sync_every=16: mean step over the floor", _over_floor(rows, 16), "<=", 1.1


def _local_loss(found: dict, baselines: dict) -> Iterator[Target]:
    for replicas, bound in (("2", 0.5), ("4", 1)):
        for workload, figures in found[replicas].items():
            excess, error = excess_loss(found[replicas], workload, baselines[workload]["no"])
            yield f"local steps, {replicas} replicas, {workload}: loss, % +- {error:.2f}", excess, "<=", bound
            least = 80 if workload in ("cautious", "lora") else 30
            yield "  their share, %", round(100 * mean(figures["share"]), 3), ">=", least


def _scaling(scaling: dict) -> Iterator[Target]:
    worst = max(row["over_bound"] for rows in scaling.values() for row in rows.values())
    yield "bytes a rank over 2(W-1)/W of the encoded size, worst", worst, "<=", 1.05


def _recovery(recovery: dict) -> Iterator[Target]:
    yield "steps until auto settles after the link drops", recovery["steps"], "<=", 100


def _overhead(overhead: dict) -> Iterator[Target]:
    yield "comm_stats' share of a step, %", 100 * overhead["stats_share"], "<=", 1
    report = overhead["report_ms"]
    yield "the report's share of a step, %", 100 * report["adds"] / report["reference_step"], "<=", 1


def _watchdog(found: dict) -> Iterator[Target]:
    shares, (few, many) = found["shares"], found["store_bytes"].values()
    yield (
        "the watchdog's share of a step, %",
        100 * (shares["threads"] + shares["hooks"] + shares["hashing"]),
        "<=",
        0.5,
    )
    # A window of ten seconds may hold ten beats or eleven. If every rank read every beat, this would be near 8.
    for state in few:
        yield f"the store's bytes a rank at 64 ranks over those at 8, {state}", many[state] / few[state], "<=", 1.25


def _triton(found: dict) -> Iterator[Target]:
    builds = found["binaries"].values()
    kernels = [kernel for build in builds for halves in build.values() for kernel in halves.values()]
    yield "registers a thread, most", max(kernel["registers"] for kernel in kernels), "<=", 128
    yield "spilled bytes, most", max(kernel["spilled_bytes"] for kernel in kernels), "<=", 0
    yield "threads of a warp on neighbouring values, fewest", min(k["fewest_neighbours"] for k in kernels), ">=", 16
    for hook, bound in (("int4", 120), ("int1", 220)):
        most = max(sum(half["instructions"] for half in build[hook].values()) for build in builds)
        yield f"{hook}'s instructions a value, most", most, "<=", bound
    yield "programs in an owner's launch, fewest", found["owners_programs"], ">=", 132
    yield "share of its window that a rank-16 matrix fills", found["lora_window_fill"], ">=", 0.5


def print_targets(results: dict, names: Iterable[str]) -> None:
    checks = (
        _speed,
        _sharding,
        _fast_link,
        _casts,
        _all_reduce,
        _lora_step,
        _host,
        _codecs,
        _memory,
        _scaling,
        _recovery,
        _overhead,
        _watchdog,
        _machine_bytes,
        _machine_speed,
        _machine_memory,
        _fsdp2_speed,
        _fsdp2_memory,
        _fsdp2_loss,
        _hsdp,
        _hsdp_loss,
        _sharded_weights,
        _start_up,
        _local_steps,
        _latency,
        _triton,
    )
    sections: dict[str, Callable[[dict], Iterator[Target]]] = {check.__name__[1:]: check for check in checks}
    sections["local_loss"] = lambda found: _local_loss(found, results["local_baselines"])
    for name in names:
        targets = (
            _loss(name, results) if name in WORKLOADS else sections[name](results[name]) if name in sections else ()
        )
        for what, value, relation, bound in targets:
            holds = value >= bound if relation == ">=" else value <= bound
            print(f"{what:<62} {value:>8.3f}  {relation} {bound:<5} {'ok' if holds else 'MISSED'}")


def print_times_to_loss(results: dict) -> None:
    for hook in ("no", *INT_HOOKS) if {"gpt", "gpt_longer", "small_gpt"} <= set(results) else ():
        steps = steps_to_plain_loss(results, hook)
        times = [f"{steps * row[hook] / 1000:.1f} s at {mbit} Mbit/s" for mbit, row in results["small_gpt"].items()]
        print(f"{hook} reaches plain DDP's final loss in {steps:.0f} steps: {', '.join(times)}")
