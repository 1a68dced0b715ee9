"""
Swaps a model's weights under local steps. For a training step the model gets the *own* weights, which this rank has
trained. Afterwards it gets the *shared* weights back, which are equal on all ranks.

| When              | A parameter holds     | Its extra buffer holds                         |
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
    """Returns the numba kernel `swap_on_cpu`, or `None` without numba. `swap` then uses torch's operations."""
    with suppress(ImportError):
        from .swap_kernel import swap_on_cpu

        return swap_on_cpu
    return None


def swap(pieces: Iterable[Piece], to_own: bool) -> None:
    """
    Switches parameter slices in place between this rank's own (locally trained) weights and those all ranks share.

    With `to_own`, each piece's `(weights, buffer)` goes from `(shared, own - shared)` to `(own, shared)`. Without
    `to_own`, it goes the other way. The pieces must be in the matching starting state. The call never waits for a GPU.
    """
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
