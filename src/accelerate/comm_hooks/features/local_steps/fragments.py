"""
Cuts a model's trained weights into *fragments* of about equal size. Under local steps, each training step averages one
fragment between the ranks.

A fragment is a list of `Chunk`s, each of which is sent as one flat tensor. A chunk is a list of `Piece`s, each of
which is a slice of one parameter.
"""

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
    """Returns a real view of `tensor` with at least one dimension. A complex tensor gains a last dimension of 2."""
    return torch.atleast_1d(torch.view_as_real(tensor) if tensor.is_complex() else tensor)


class Piece:
    """
    A slice of one parameter along one dimension. Local steps average only some of these slices in each step.

    Args:
        spec: Describes the parameter, and holds it as `spec.parameter`.
        order: The parameter's dimensions in memory order, from the outermost.
        rows: The `(dim, start, length)` for `Tensor.narrow` that select the slice, once the dimensions are in `order`.

    Attributes:
        buffer: Extra storage in the shape of the slice, for a second version of its weights. The `Chunk` that contains
            the piece sets it to a view of the chunk's flat buffer.
    """

    buffer: Tensor
    _arrays: tuple[ndarray, ...] = ()

    def __init__(self, spec: ParameterSpec, order: tuple[int, ...], rows: tuple[int, int, int]) -> None:
        self.spec, self._order, self._rows, self._address = spec, order, rows, 0

    def within(self, whole: Tensor) -> Tensor:
        """
        Returns a view of the slice of `whole` that this piece covers, with the dimensions in memory order.

        `whole` has the shape of the piece's parameter, as `as_real` views that parameter.
        """
        return whole.permute(self._order).narrow(*self._rows)

    @property
    def weights(self) -> Tensor:
        """
        A view of the slice of the parameter that this piece covers. Autograd does not notice a write to the view.
        """
        # A script may give a parameter new memory, by assigning to `parameter.data`.
        if self._address != (address := self.spec.parameter.data_ptr()):
            self._view, self._address, self._arrays = self.within(as_real(self.spec.parameter.data)), address, ()
        return self._view

    def arrays(self) -> tuple[ndarray, ...]:
        """
        Returns `(self.weights, self.buffer)` as flat NumPy arrays that share the tensors' memory, for a numba kernel.

        The result is an empty tuple unless the weights are contiguous float32 values on the CPU.
        """
        weights = self.weights
        if not self._arrays and weights.is_cpu and weights.dtype == torch.float32 and weights.is_contiguous():
            self._arrays = weights.numpy().ravel(), self.buffer.numpy().ravel()
        return self._arrays


class Chunk:
    """
    Slices of parameters, all of one dtype and device, that local steps average together as one flat tensor.

    Local steps keep two versions of each weight: the *shared* weight, which is equal on all ranks, and this rank's
    *own* weight, which it has trained since the last average.

    Attributes:
        sizes: The number of values in each of `pieces`.
        segments: The offset and shape of each piece in the flat tensor, for the all-reduce.
        buffer: A flat tensor with one value for each weight. Once ranks train apart, it holds the shared weights
            during a training step, and the own minus the shared weights between steps. `swap.py` switches between the
            two.
        correction: What must still be added to the own weights to apply the latest average, or `None`.
        has_drifted: Whether the user's script has made the shared weights of this chunk differ between ranks.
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
        """
        Yields each piece (parameter slice) of this chunk with the matching view of `flat`, in the piece's shape.

        `flat` is a vector that holds the values of all pieces one after another, as `self.buffer` does.
        """
        return ((piece, part.view(piece.weights.shape)) for piece, part in zip(self.pieces, flat.split(self.sizes)))

    def copy_weights(self) -> Tensor:
        """Returns a flat copy of the values that this chunk's parameter slices now hold, in float32 or wider."""
        flat = torch.cat([piece.weights.reshape(-1) for piece in self.pieces])
        return flat.to(torch.promote_types(flat.dtype, torch.float32))


def cut_into_fragments(specs: Collection[ParameterSpec], count: int) -> list[list[Chunk]]:
    """
    Divides the parameters that `specs` describe into `count` parts of about equal size, called fragments.

    Local steps average one fragment in each training step. Each fragment is returned as a list of `Chunk`s, which are
    groups of parameter slices that travel in one all-reduce. Each chunk allocates a buffer of its own size. A large
    parameter is spread over several fragments, and a fragment of a very small model may be empty.
    """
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
