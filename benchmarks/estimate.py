"""Prints the manual's estimate for GPU clusters. It is arithmetic on the assumptions below, and measures nothing."""

TOKENS_A_GPU = 8192
FLOPS = 200e12
# About 100 bytes of memory traffic a parameter, at 2 TB/s.
CODEC_SECONDS = 0.05e-9
BITS = {"fp16": 16, "int8": 8.11, "int4": 4.18}


def step_seconds(bits: float, gpus: int, gbit: float) -> float:
    """For one parameter. Sending overlaps backward, which is two thirds of the compute."""
    compute = 6 * TOKENS_A_GPU / FLOPS
    sending = 2 * (gpus - 1) / gpus * bits / (gbit * 1e9)
    return compute / 3 + max(2 * compute / 3 + CODEC_SECONDS * (bits < 16), sending)


if __name__ == "__main__":
    for gbit in (10, 25, 100, 400):
        cells = [
            " to ".join(f"{step_seconds(32, gpus, gbit) / step_seconds(bits, gpus, gbit):.1f}×" for gpus in (8, 512))
            for bits in BITS.values()
        ]
        print(f"| {gbit} Gbit/s | {' | '.join(cells)} |")
