"""PowerSGD's step on gradients of one shape, which a device takes together to save launches."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.batched import copy_each


# The index of a matrix's first parameter, and its rows and columns.
MatrixKey = tuple[int, int, int]
# Stacking copies a matrix, which for a larger one costs more than its launches.
_LARGEST_STACKED_ON_CPU, _LARGEST_STACKED = 2**14, 2**20


class Matrix(NamedTuple):
    """A gradient viewed as a matrix, and its residual, in multiples of the one number in `unit`."""

    key: MatrixKey
    gradient: Tensor
    residual: Tensor | None
    unit: Tensor


def stack(tensors: Sequence[Tensor]) -> Tensor:
    """One tensor as it is, or several with a leading dimension."""
    return tensors[0] if len(tensors) == 1 else torch.stack(list(tensors))


class Batch:
    """Matrices of one shape, and their factors during one exchange, each as `stack` would give them."""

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
        self.device, self.dtype = (
            matrices[0].gradient.device,
            torch.promote_types(matrices[0].gradient.dtype, torch.float32),
        )
        self._is_wide = self.dtype == matrices[0].gradient.dtype

    def unstack(self, tensor: Tensor) -> list[Tensor]:
        return [tensor] if len(self.matrices) == 1 else list(tensor.unbind())

    def _corrected(self) -> Tensor:
        """The gradient plus the residual. It is kept in the bucket, unless that is too narrow to hold it."""
        wide = stack(self._gradients).to(self.dtype)
        return wide if self._is_wide or not self._residuals else wide.addcmul_(stack(self._residuals), self._units)

    def find_left(self, start: Tensor) -> None:
        corrected = self._corrected()
        if self._is_wide and self._residuals:
            corrected.addcmul_(stack(self._residuals), self._units)
            if len(self.matrices) > 1:
                copy_each(self._gradients, corrected.unbind())
        self.left = (corrected @ start.mT).mT.contiguous()

    def find_right(self, left: Tensor) -> None:
        """`left` is the orthonormal average of the left factors."""
        # Orthonormalizing leaves noise where all factors were zero, and that row of the gradient must stay zero.
        left = left * self.left.any(-2, keepdim=True)
        self.left, self.own_right = left, left @ self._corrected()
        self.right = self.own_right.clone()

    def without(self, keys: Set[MatrixKey]) -> "Batch":
        """The other matrices, of which there must be some, with their factors."""
        if keys.isdisjoint(self.keys):
            return self
        kept = [index for index, key in enumerate(self.keys) if key not in keys]
        rest = Batch([self.matrices[index] for index in kept])
        factors = (self.random, self.left, self.right, self.own_right)
        rest.random, rest.left, rest.right, rest.own_right = (
            stack([each[index] for index in kept]) for each in factors
        )
        return rest

    def keep_what_is_missed(self, units: Mapping[MatrixKey, float]) -> None:
        """With this rank's own factor, the residuals' mean is as with the shared one, and they do not drift apart."""
        if len(self._residuals) == 1:
            factor, out = 1 / units[self.keys[0]], self._residuals[0]
            torch.mul(self._corrected(), factor, out=out).addmm_(self.left.T, self.own_right, alpha=-factor)
        elif self._residuals:
            missed = self._corrected().baddbmm_(self.left.mT, self.own_right, alpha=-1).div_(self._units)
            copy_each(self._residuals, missed.unbind())

    def write_gradients(self) -> None:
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
