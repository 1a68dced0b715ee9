"""Prints the manual's estimate for GPU clusters. It is arithmetic on the assumptions below, and measures nothing."""

import json
from pathlib import Path


GPUS_A_MACHINE = 8
# GPT-2's, for which the host's time is known.
PARAMETERS = 124e6
TOKENS_A_GPU = 8192
FLOPS = 200e12
# About 100 bytes of memory traffic a parameter, at 2 TB/s.
CODEC_SECONDS = 0.05e-9
# An H100's 132 SMs each start 128 threads' instructions a cycle, at 1.7 GHz.
INSTRUCTIONS_A_SECOND = 132 * 128 * 1.7e9
BITS = {"no": 32, "fp16": 16, "int8": 8.12, "int4": 4.2, "int2": 2.16}
# Gbit/s that each GPU can send within its machine.
INSIDE = {"PCIe": 100, "NVLink": 2400}


def copies_in_a_ring(parties: int) -> float:
    """What each party sends in an all-reduce. The hooks' own exchange between machines sends as much."""
    return 2 * (parties - 1) / parties


def _nccl_seconds(bits: float, machines: int, gbit: float, inside_gbit: float) -> float:
    """NCCL's all-reduce, by the better of ring and tree. Between two machines a tree sends one copy, and else two."""
    ring = copies_in_a_ring(machines * GPUS_A_MACHINE)
    return bits * max(min(ring, 1 if machines == 2 else 2) / gbit, ring / inside_gbit) / 1e9


def _two_level_seconds(bits: float, machines: int, gbit: float, inside_gbit: float) -> float:
    """The stages are issued in one order, so their times are taken to add up."""
    inside = (GPUS_A_MACHINE - 1) / GPUS_A_MACHINE * (32 + bits * (2 if machines == 2 else 1))
    return (copies_in_a_ring(machines) * bits / gbit + inside / inside_gbit) / 1e9


def _hook_seconds(hook: str, results: dict) -> float:
    """What a hook adds to backward: its kernels, at the higher of their two lower bounds, and the host's time."""
    compiled = [each[hook] for each in results["triton"]["binaries"].values() if hook in each]
    instructions = max((sum(half["instructions"] for half in each.values()) for each in compiled), default=0)
    host = results["host"]["2x8"]["fp16" if hook == "fp16" else "int4"] / 1000
    return max(CODEC_SECONDS, instructions / INSTRUCTIONS_A_SECOND) + host / PARAMETERS


def step_seconds(hook: str, machines: int, gbit: float, inside_gbit: float, results: dict) -> float:
    """For one parameter. Sending overlaps backward, which is two thirds of the compute."""
    compute, added = 6 * TOKENS_A_GPU / FLOPS, 0 if hook == "no" else _hook_seconds(hook, results)
    route = _nccl_seconds if hook in ("no", "fp16") else _two_level_seconds
    return compute / 3 + max(2 * compute / 3 + added, route(BITS[hook], machines, gbit, inside_gbit))


def main() -> None:
    results = json.loads(Path(__file__).with_name("results.json").read_text())
    for name, inside in INSIDE.items():
        for gbit in (1, 10, 25, 100):
            times = {hook: [step_seconds(hook, count, gbit, inside, results) for count in (2, 64)] for hook in BITS}
            cells = [
                " to ".join(f"{plain / ours:.1f}×" for plain, ours in zip(times["no"], times[hook]))
                for hook in ("fp16", "int8", "int4")
            ]
            print(f"| {name} | {gbit} Gbit/s | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
