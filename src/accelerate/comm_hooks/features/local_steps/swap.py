"""
Swaps a replica's own weights into the model for a training step, and the shared weights back in afterwards.

| When              | A parameter holds     | Its buffer holds                               |
| Between steps     | The shared weights    | The pending change: own weights minus shared   |
| During a step     | The own weights       | The shared weights                             |

The shared weights are only ever copied, so they come back with the same bits. An edit of the parameters between steps
changes the shared weights, and the next step adds the pending change to the edited weights. The swap moves values, and
leaves the parameters' memory where it is, since scripts, cuDNN and `state_dict()` keep views of that memory.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

import torch

from ...runtime.batched import copy_each, in_chunks, sums_of, without_infinities
from .fragments import Piece


# The temporary copy should stay in the CPU's cache.
_CPU_BYTES = 2**19


@cache
def _cpu_kernel() -> Callable | None:
    """numba is an extra. Without it, a CPU takes the same operations as a GPU."""
    with suppress(ImportError):
        from .swap_kernel import swap_on_cpu

        return swap_on_cpu
    return None


def swap(pieces: Iterable[Piece], to_own: bool) -> None:
    """Moves `pieces` to the table's second row if `to_own`, or else to its first. Never waits for the device."""
    for alike in in_chunks(pieces, lambda piece: piece.buffer, _CPU_BYTES):
        weights, buffers = [piece.weights for piece in alike], [piece.buffer for piece in alike]
        fits_kernel = all(each.is_cpu and each.dtype == torch.float32 and each.is_contiguous() for each in weights)
        if fits_kernel and (swap_on_cpu := _cpu_kernel()):
            for own, buffer in zip(weights, buffers):
                swap_on_cpu(own.numpy().ravel(), buffer.numpy().ravel(), to_own)
        elif to_own:
            sums = sums_of(weights, buffers)
            copy_each(buffers, weights)
            copy_each(weights, sums)
        else:
            # A weight of minus infinity, as in a learned mask, must not get a pending change of NaN.
            changes = sums_of(weights, without_infinities(buffers), -1)
            copy_each(weights, buffers)
            copy_each(buffers, changes)
