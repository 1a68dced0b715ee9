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

from ...runtime.batched import copy_each, in_chunks, sums_of, without_infinities
from .fragments import Piece


# The temporary copy should stay in the CPU's cache.
_CPU_BYTES = 2**19


@cache
def _cpu_kernel() -> Callable | None:
    """Returns numba's kernel for the swap, or `None` without numba. A CPU then swaps as a GPU does."""
    with suppress(ImportError):
        from .swap_kernel import swap_on_cpu

        return swap_on_cpu
    return None


def swap(pieces: Iterable[Piece], to_own: bool) -> None:
    """Puts the replica's own weights into `pieces` if `to_own`, or else the shared weights. Never waits for a GPU."""
    others = []
    for piece in pieces:
        if (arrays := piece.arrays()) and (swap_on_cpu := _cpu_kernel()):
            swap_on_cpu(*arrays, to_own)
        else:
            others.append(piece)
    for alike in in_chunks(others, lambda piece: piece.buffer, _CPU_BYTES):
        weights, buffers = [piece.weights for piece in alike], [piece.buffer for piece in alike]
        # A weight of minus infinity, as in a learned mask, must not get a pending change of NaN.
        new = sums_of(weights, buffers) if to_own else sums_of(weights, without_infinities(buffers), -1)
        vacated, filled = (buffers, weights) if to_own else (weights, buffers)
        copy_each(vacated, filled)
        copy_each(filled, new)
