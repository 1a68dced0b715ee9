"""
Computes PowerSGD's matrix products. The step numbers refer to `averager.py`.

Small gradients of one shape are stacked and multiplied together, which saves kernel launches.
"""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.batched import copy_each


# The index of a matrix's first parameter, and its rows and columns.
MatrixKey = tuple[int, int, int]
# The most values that a stacked matrix may have. Copying a larger matrix costs more than the launches that it saves.
_LARGEST_STACKED_ON_CPU, _LARGEST_STACKED = 2**14, 2**20


class Matrix(NamedTuple):
    """
    One gradient that PowerSGD compresses, viewed as a matrix.

    Args:
        key: The index of the matrix's first parameter, its rows and its columns.
        gradient: A view into DDP's bucket.
        residual: What earlier steps have not sent, divided by `unit`. It is `None` if error feedback is off, or if
            this rank has run out of inputs under `Join`.
        unit: A tensor of one value. The matrix to compress is `gradient + unit * residual`.
    """

    key: MatrixKey
    gradient: Tensor
    residual: Tensor | None
    unit: Tensor


def stack(tensors: Sequence[Tensor]) -> Tensor:
    """Stacks `tensors` along a new first dimension. A single tensor is returned as it is, without that dimension."""
    return tensors[0] if len(tensors) == 1 else torch.stack(list(tensors))


class Batch:
    """
    Computes PowerSGD's factors for one or more gradient matrices of one shape, during one exchange.

    The averager calls `find_left`, `find_right`, `update_residuals` and `write_gradients` in this order, and averages
    the factors over the ranks in between. With several matrices, each attribute below has a first dimension that
    counts the matrices. With a single matrix, it has not.

    Attributes:
        random: The random right factor, `[rank, columns]`, which the averager sets.
        left: The left factor, `[rank, rows]`.
        right: The right factor, `[rank, columns]`, which is averaged over the ranks in place.
        own_right: This rank's right factor from before the averaging.
    """

    random: Tensor
    left: Tensor
    right: Tensor
    own_right: Tensor

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        self.matrices = matrices
        self.keys = tuple(matrix.key for matrix in matrices)
        self._gradients = [matrix.gradient for matrix in matrices]
        self._residuals = [matrix.residual for matrix in matrices if matrix.residual is not None]
        self._units = stack([matrix.unit for matrix in matrices])[..., None, None]
        self.device = matrices[0].gradient.device
        self.dtype = torch.promote_types(matrices[0].gradient.dtype, torch.float32)
        self._is_wide = self.dtype == matrices[0].gradient.dtype

    def unstack(self, tensor: Tensor) -> list[Tensor]:
        """Returns a view of `tensor` for each matrix of the batch. This undoes `stack`."""
        return [tensor] if len(self.matrices) == 1 else list(tensor.unbind())

    def _corrected(self) -> Tensor:
        """
        Returns the gradients plus their residuals, stacked, in float32 or a wider type.

        If the bucket has that type, `find_left` adds the residuals into the bucket once, and this method only reads
        the bucket. A 16-bit bucket would round the sum, so then the sum is computed again in each call.
        """
        wide = stack(self._gradients).to(self.dtype)
        return wide if self._is_wide or not self._residuals else wide.addcmul_(stack(self._residuals), self._units)

    def find_left(self, start: Tensor) -> None:
        """
        Adds the residuals to the gradients, and sets `left` to the product with the right factor `start` (steps 1, 2).
        """
        corrected = self._corrected()
        if self._is_wide and self._residuals:
            corrected.addcmul_(stack(self._residuals), self._units)
            if len(self.matrices) > 1:
                copy_each(self._gradients, corrected.unbind())
        self.left = (corrected @ start.mT).mT.contiguous()

    def find_right(self, left: Tensor) -> None:
        """
        Sets `right` and `own_right` to the product of `left` with the gradients plus their residuals (step 5).

        `left` is the left factor after averaging and orthonormalizing. It replaces `self.left`.
        """
        # A gradient's row that is zero on every rank must stay zero. Its entries in the averaged factor were zero, but
        # orthonormalizing can leave noise there.
        left = left * self.left.any(-2, keepdim=True)
        self.left, self.own_right = left, left @ self._corrected()
        self.right = self.own_right.clone()

    def without(self, keys: Set[MatrixKey]) -> "Batch":
        """Returns a batch of the matrices whose key is not in `keys`, with their factors. At least one must remain."""
        if keys.isdisjoint(self.keys):
            return self
        kept = [index for index, key in enumerate(self.keys) if key not in keys]
        rest = Batch([self.matrices[index] for index in kept])
        factors = (self.random, self.left, self.right, self.own_right)
        rest.random, rest.left, rest.right, rest.own_right = (
            stack([each[index] for index in kept]) for each in factors
        )
        return rest

    def update_residuals(self, units: Mapping[MatrixKey, float]) -> None:
        """
        Sets each residual to what the factors miss: `(gradient + old residual - left.T @ own_right) / unit` (step 7).

        Must be called before `write_gradients`. `units` holds each matrix's unit as a Python number. Using this rank's
        own right factor gives the same mean residual as using the averaged factor, and keeps the ranks' residuals from
        drifting apart.
        """
        if len(self._residuals) == 1:
            factor, out = 1 / units[self.keys[0]], self._residuals[0]
            torch.mul(self._corrected(), factor, out=out).addmm_(self.left.T, self.own_right, alpha=-factor)
        elif self._residuals:
            missed = self._corrected().baddbmm_(self.left.mT, self.own_right, alpha=-1).div_(self._units)
            copy_each(self._residuals, missed.unbind())

    def write_gradients(self) -> None:
        """
        Overwrites the gradients in the bucket with the approximation of their average, `left.T @ right` (step 8).
        """
        if len(self.matrices) == 1 and self._is_wide:
            torch.mm(self.left.T, self.right, out=self._gradients[0])
        else:
            copy_each(self._gradients, self.unstack(self.left.mT @ self.right))


def batches_of(matrices: Sequence[Matrix]) -> list[Batch]:
    """Groups the small matrices of each shape into one batch. Each large matrix is a batch by itself."""
    groups: dict[tuple, list[Matrix]] = {}
    for matrix in matrices:
        alone = matrix.gradient.numel() > (_LARGEST_STACKED_ON_CPU if matrix.gradient.is_cpu else _LARGEST_STACKED)
        groups.setdefault(matrix.key if alone else matrix.key[1:], []).append(matrix)
    return [Batch(group) for group in groups.values()]
