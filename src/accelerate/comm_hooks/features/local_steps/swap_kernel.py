"""
A numba kernel that swaps a model's weights for local steps (see `swap.py`) in one loop on a CPU, where torch's
operations take more than twice as long.
"""

from numpy import float32, ndarray

from ..quantization.kernels.numba_cpu import kernel


@kernel("void(float32[::1], float32[::1], boolean)")
def swap_on_cpu(weights: ndarray, buffer: ndarray, to_own: bool) -> None:
    """
    Switches `weights` in place between this rank's own (locally trained) weights and those that all ranks share.

    With `to_own`, `(weights, buffer)` goes from `(shared, own - shared)` to `(own, shared)`. Without `to_own`, it goes
    the other way, and equal values give a difference of zero even if they are infinite.
    """
    for index in range(len(weights)):
        weight, other = weights[index], buffer[index]
        weights[index] = weight + other if to_own else other
        buffer[index] = weight if to_own else float32(0) if weight == other else weight - other
