"""Cuts a model's trained weights into fragments of equal size, of which each step exchanges one."""

from collections.abc import Collection, Iterator
from itertools import accumulate

import torch
from numpy import ndarray
from torch import Tensor

from ...averaging.bucket import ParameterSpec
from ...collectives.memory_order import memory_order
from ...collectives.plan import FEWEST_VALUES
from ...collectives.segment import Segment
from ...runtime.batched import in_chunks


# These sizes bound the temporary memory of an exchange, and let one chunk be sent while the next is encoded.
_CPU_CHUNK_BYTES = 2**21
_CPU_PIECE_VALUES, _DEVICE_PIECE_VALUES = 2**19, 2**23
# A tensor is cut along its first dimension with this many rows, so that the cuts can fall where they are needed.
_ENOUGH_ROWS = 256


def as_real(tensor: Tensor) -> Tensor:
    """Views a tensor as real numbers in at least one dimension."""
    return torch.atleast_1d(torch.view_as_real(tensor) if tensor.is_complex() else tensor)


class Piece:
    """
    Some consecutive rows of one parameter.

    Args:
        order: The parameter's dimensions in memory order, from the outermost.
        rows: The arguments of `Tensor.narrow` that select the rows, once the dimensions are in that order.

    Attributes:
        buffer: The piece's part of its chunk's buffer, in the shape of `weights`.
    """

    buffer: Tensor
    _arrays: tuple[ndarray, ...] = ()

    def __init__(self, spec: ParameterSpec, order: tuple[int, ...], rows: tuple[int, int, int]) -> None:
        self.spec, self._order, self._rows, self._address = spec, order, rows, 0

    def within(self, whole: Tensor) -> Tensor:
        """Views the piece's rows of a real tensor that has the parameter's shape."""
        return whole.permute(self._order).narrow(*self._rows)

    @property
    def weights(self) -> Tensor:
        """A view of the piece's rows of the parameter. Autograd does not notice a write to the view."""
        # A script may give a parameter new memory, by assigning to `parameter.data`.
        if self._address != (address := self.spec.parameter.data_ptr()):
            self._view, self._address, self._arrays = self.within(as_real(self.spec.parameter.data)), address, ()
        return self._view

    def arrays(self) -> tuple[ndarray, ...]:
        """`weights` and `buffer` as NumPy vectors for the CPU's kernel, or nothing if that kernel cannot take them."""
        weights = self.weights
        if not self._arrays and weights.is_cpu and weights.dtype == torch.float32 and weights.is_contiguous():
            self._arrays = weights.numpy().ravel(), self.buffer.numpy().ravel()
        return self._arrays


class Chunk:
    """
    Pieces of one type and device that are exchanged together, as one flat tensor.

    Attributes:
        buffer: One more value for each weight. `swap.py` explains what the buffer holds at which time.
        correction: What the last exchange still has to add to this replica's weights, or `None`.
        has_drifted: Whether the script has left the ranks with different shared weights in this chunk.
    """

    correction: Tensor | None = None
    has_drifted = False

    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces, self.sizes = pieces, [piece.weights.numel() for piece in pieces]
        self.buffer = pieces[0].weights.new_zeros(sum(self.sizes))
        self.segments = tuple(
            Segment(offset, tuple(piece.weights.shape), piece.spec.index, piece.spec.exact)
            for offset, piece in zip(accumulate(self.sizes, initial=0), pieces)
        )
        for piece, part in self.split(self.buffer):
            piece.buffer = part

    def split(self, flat: Tensor) -> Iterator[tuple[Piece, Tensor]]:
        """Pairs each piece with its part of a tensor that is laid out like `buffer`."""
        return ((piece, part.view(piece.weights.shape)) for piece, part in zip(self.pieces, flat.split(self.sizes)))

    def copy_weights(self) -> Tensor:
        """Returns a flat copy of the parameters' values, in float32 or wider."""
        flat = torch.cat([piece.weights.reshape(-1) for piece in self.pieces])
        return flat.to(torch.promote_types(flat.dtype, torch.float32))


def cut_into_fragments(specs: Collection[ParameterSpec], count: int) -> list[list[Chunk]]:
    """Returns `count` fragments, each as a list of chunks. A large parameter is spread over several fragments."""
    fragments: list[list[Piece]] = [[] for _ in range(count)]
    total, placed = sum(as_real(spec.parameter).numel() for spec in specs), 0
    for spec in (spec for spec in specs if spec.size):
        order = memory_order(whole := as_real(spec.parameter.data))
        dimension = max(range(whole.dim()), key=lambda each: min(whole.shape[order[each]], _ENOUGH_ROWS))
        rows, start = whole.shape[order[dimension]], 0
        row_size, largest = whole.numel() // rows, _CPU_PIECE_VALUES if whole.is_cpu else _DEVICE_PIECE_VALUES
        while start < rows:
            # A codec sends a very small piece uncompressed, so no cut is made close to a fragment's or a tensor's end.
            number = min((placed + FEWEST_VALUES) * count // total, count - 1)
            room = min(max((number + 1) * total // count - placed, FEWEST_VALUES), largest)
            length = -(-room // row_size) if (rows - start) * row_size >= room + FEWEST_VALUES else rows - start
            fragments[number].append(Piece(spec, order, (dimension, start, length)))
            start, placed = start + length, placed + length * row_size
    return [
        [Chunk(pieces) for pieces in in_chunks(fragment, lambda piece: piece.weights, _CPU_CHUNK_BYTES)]
        for fragment in fragments
    ]
