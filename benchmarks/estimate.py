"""Prints the manual's estimate for GPU clusters. It is arithmetic on the assumptions below, and measures nothing."""

GPUS_A_MACHINE = 8
TOKENS_A_GPU = 8192
FLOPS = 200e12
# About 100 bytes of memory traffic a parameter, at 2 TB/s.
CODEC_SECONDS = 0.05e-9
BITS = {"no": 32, "fp16": 16, "int8": 8.12, "int4": 4.2, "int2": 2.16}
# Gbit/s that each GPU can send within its machine.
INSIDE = {"PCIe": 100, "NVLink": 2400}


def bits_leaving(hook: str, machines: int, gpus: int = GPUS_A_MACHINE) -> float:
    """What a machine sends to the others for one parameter. Plain DDP's ring has all GPUs in it."""
    parties = machines * gpus if hook == "no" else machines
    return 2 * (parties - 1) / parties * BITS[hook]


def step_seconds(hook: str, machines: int, gbit: float, inside_gbit: float) -> float:
    """For one parameter. Sending overlaps backward, which is two thirds of the compute."""
    compute, leaving = 6 * TOKENS_A_GPU / FLOPS, bits_leaving(hook, machines)
    if hook == "no":
        return compute / 3 + max(2 * compute / 3, leaving / (1e9 * min(gbit, inside_gbit)))
    passed_on = BITS[hook] * (2 if machines == 2 and hook != "fp16" else 1)
    inside = (GPUS_A_MACHINE - 1) / GPUS_A_MACHINE * (32 + passed_on)
    # On NCCL the stages share a communicator, so their times add up.
    sending = (leaving / gbit + inside / inside_gbit) / 1e9
    return compute / 3 + max(2 * compute / 3 + CODEC_SECONDS, sending)


if __name__ == "__main__":
    for name, inside_gbit in INSIDE.items():
        for gbit in (1, 10, 25, 100):
            times = {hook: [step_seconds(hook, machines, gbit, inside_gbit) for machines in (2, 64)] for hook in BITS}
            cells = [
                " to ".join(f"{plain / ours:.1f}×" for plain, ours in zip(times["no"], times[hook]))
                for hook in ("fp16", "int8", "int4")
            ]
            print(f"| {name} | {gbit} Gbit/s | {' | '.join(cells)} |")
