"""The swap of `swap.py` as one loop for CPUs, where torch's operations take more than twice as long."""

from numpy import float32, ndarray

from ..quantization.kernels.numba_cpu import kernel


@kernel("void(float32[::1], float32[::1], boolean)")
def swap_on_cpu(weights: ndarray, buffer: ndarray, to_own: bool) -> None:
    for index in range(len(weights)):
        weight, other = weights[index], buffer[index]
        weights[index] = weight + other if to_own else other
        buffer[index] = weight if to_own else float32(0) if weight == other else weight - other
