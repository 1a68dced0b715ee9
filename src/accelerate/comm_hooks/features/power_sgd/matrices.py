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
        key: The tuple `(index of the matrix's first parameter, number of rows, number of columns)`.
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
    Computes PowerSGD's factors for one or more gradient matrices of one shape, during one backward pass.

    `PowerSGDAverager` calls `find_left`, `find_right`, `update_residuals` and `write_gradients` in this order, and
    averages the factors over the ranks in between. With several matrices, each attribute below has a first dimension
    that counts the matrices. With a single matrix, there is no such dimension. In the shapes, `rank` is the matrix
    rank of the approximation.

    Attributes:
        random: The random right factor, `[rank, columns]`, which `PowerSGDAverager` sets.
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
        """
        Splits `tensor` along its first dimension, into a view for each gradient matrix of this batch.

        A batch of one matrix has no such dimension, so the result is then `[tensor]`.
        """
        return [tensor] if len(self.matrices) == 1 else list(tensor.unbind())

    def _corrected(self) -> Tensor:
        """
        Returns the matrices that PowerSGD compresses, in float32 or a wider type, and stacked if there are several.

        Each matrix is a gradient plus its residual (what earlier steps have not sent), if it has one. If DDP's bucket
        has that type, this method only reads the bucket, so the result includes the residuals only after `find_left`
        has added them there. A 16-bit bucket would round the sum, so then the sum is computed again in each call.
        """
        wide = stack(self._gradients).to(self.dtype)
        return wide if self._is_wide or not self._residuals else wide.addcmul_(stack(self._residuals), self._units)

    def find_left(self, start: Tensor) -> None:
        """
        Computes PowerSGD's left factor on this rank, `self.left = (M @ start.T).T`, for each matrix. These are steps 1
        and 2 of the algorithm in `averager.py`.

        `M` is the gradient plus its residual (what earlier steps have not sent), if it has one. A gradient of float32
        or a wider type is overwritten with `M`. `start` is the right factor from which the power iteration starts.
        """
        corrected = self._corrected()
        if self._is_wide and self._residuals:
            corrected.addcmul_(stack(self._residuals), self._units)
            if len(self.matrices) > 1:
                copy_each(self._gradients, corrected.unbind())
        self.left = (corrected @ start.mT).mT.contiguous()

    def find_right(self, left: Tensor) -> None:
        """
        Computes PowerSGD's right factor on this rank, `left @ M`, for each matrix. This is step 5 of the algorithm in
        `averager.py`.

        `M` is the gradient plus what earlier steps have not sent. `left` is the left factor after averaging and
        orthonormalizing. It replaces `self.left`, whose columns of zeros stay zero. The result is stored twice: in
        `self.right`, which the caller then averages in place, and in `self.own_right`, which stays this rank's.
        """
        # A gradient's row that is zero on every rank must stay zero. Its entries in the averaged factor were zero, but
        # orthonormalizing can leave noise there.
        left = left * self.left.any(-2, keepdim=True)
        self.left, self.own_right = left, left @ self._corrected()
        self.right = self.own_right.clone()

    def without(self, keys: Set[MatrixKey]) -> "Batch":
        """
        Returns a batch of this batch's gradient matrices, with their factors, except for the matrices that `keys`
        names.

        A key is `(parameter index, rows, columns)`. At least one matrix must remain. Returns `self` if none is
        removed.
        """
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
        Stores what PowerSGD's factors miss as each matrix's *residual*, which the next step adds to its gradient (step
        7).

        The new residual is `(gradient + unit * old residual - left.T @ own_right) / unit`, where `unit` is the scale
        factor of the stored residual. `units` holds each matrix's unit as a Python number. Does nothing if the
        matrices have no residuals. Must be called before `write_gradients`. Using this rank's own right factor gives
        the same mean residual as using the averaged factor, and keeps the ranks' residuals from drifting apart.
        """
        if len(self._residuals) == 1:
            factor, out = 1 / units[self.keys[0]], self._residuals[0]
            torch.mul(self._corrected(), factor, out=out).addmm_(self.left.T, self.own_right, alpha=-factor)
        elif self._residuals:
            missed = self._corrected().baddbmm_(self.left.mT, self.own_right, alpha=-1).div_(self._units)
            copy_each(self._residuals, missed.unbind())

    def write_gradients(self) -> None:
        """
        Overwrites the gradients in DDP's bucket with PowerSGD's approximation of their average over the ranks (step
        8).

        The approximation is `self.left.T @ self.right`, the product of the two averaged factors.
        """
        if len(self.matrices) == 1 and self._is_wide:
            torch.mm(self.left.T, self.right, out=self._gradients[0])
        else:
            copy_each(self._gradients, self.unstack(self.left.mT @ self.right))


def batches_of(matrices: Sequence[Matrix]) -> list[Batch]:
    """
    Groups gradient matrices into batches, each of which PowerSGD stacks and multiplies in one call.

    Small matrices of the same shape share a batch. A matrix of more than `_LARGEST_STACKED` values, or
    `_LARGEST_STACKED_ON_CPU` on a CPU, is a batch by itself.
    """
    groups: dict[tuple, list[Matrix]] = {}
    for matrix in matrices:
        alone = matrix.gradient.numel() > (_LARGEST_STACKED_ON_CPU if matrix.gradient.is_cpu else _LARGEST_STACKED)
        groups.setdefault(matrix.key if alone else matrix.key[1:], []).append(matrix)
    return [Batch(group) for group in groups.values()]
