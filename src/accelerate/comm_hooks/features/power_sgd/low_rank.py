"""
Holds the linear algebra on PowerSGD's factors: orthonormalizing them, and preparing the next warm start.

Both factors of a matrix are stored with the shape `[rank, length]`, where `rank` is the rank of the approximation.
That is the transpose of the paper's layout, and makes the products with a thin factor several times faster.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


# The largest number of values in the tensor that `_orthonormalize_padded` allocates.
_LARGEST_PADDED = 2**23


def _gram_schmidt(factors: Tensor) -> tuple[Tensor, Tensor]:
    """
    Orthonormalizes the rows of each matrix in `factors`, which has the shape `[matrices, rows, length]`.

    Returns the new rows, and for each row the length of its part that was orthogonal to the rows before it. The
    earlier rows are projected out of a row twice. That makes the row orthogonal to them, unless what remains is as
    small as rounding error, in which case the row becomes zero.
    """
    limits = torch.finfo(factors.dtype)
    peaks = factors.abs().amax(-1, keepdim=True).clamp_(min=limits.tiny)
    rows, lengths = factors / peaks, []
    for index in range(rows.shape[1]):
        row, earlier = rows[:, index : index + 1], rows[:, :index]
        for _ in range(2 if index else 0):
            row = torch.baddbmm(row, row @ earlier.mT, earlier, alpha=-1)
        lengths.append(row.norm(dim=-1, keepdim=True))
        torch.div(row, torch.threshold(lengths[-1], limits.eps, math.inf), out=rows[:, index : index + 1])
    return rows, (torch.cat(lengths, 1) * peaks).squeeze(-1)


def orthonormalize(factors: Tensor, epsilon: float = 0.0) -> Tensor:
    """
    Returns orthonormal rows that span the rows of `factors`, which has the shape `[..., rows, length]`.

    Zero rows and linearly dependent rows are safe. The QR decomposition uses Householder reflections, which never
    divide by a row's norm. On a GPU, a 3-dimensional stack with more matrices than rows takes Gram-Schmidt instead,
    which sets such rows to zero.

    If `epsilon` is not 0, weak directions are faded out. Each row is multiplied by `s / (s + epsilon * max(s))`, where
    `s` is the length of the row's part that was orthogonal to the rows before it.
    """
    # cuSOLVER decomposes a stack one matrix at a time. Gram-Schmidt loops over the rows instead, if those are fewer.
    if factors.dim() == 3 and not factors.is_cpu and factors.shape[1] < len(factors):
        rows, lengths = _gram_schmidt(factors)
    else:
        basis, triangle = torch.linalg.qr(factors.mT)
        rows, lengths = basis.mT.contiguous(), triangle.diagonal(dim1=-2, dim2=-1)
    if epsilon:
        shares = lengths.abs().clamp(min=torch.finfo(rows.dtype).tiny)
        rows.mul_((shares / (shares + epsilon * shares.amax(-1, keepdim=True))).unsqueeze(-1))
    return rows


def _orthonormalize_padded(factors: Sequence[Tensor], epsilon: float) -> list[Tensor]:
    """
    Returns each entry of `factors` with its rows orthonormalized, using one call of `orthonormalize` for all.

    An entry is a matrix `[rows, length]` or a stack of such matrices. An `epsilon` above 0 fades out rows that add
    little to the rows before them. All matrices must have the same number of rows. They are padded with zeros to one
    length, which does not change the result.
    """
    stacks = [factor.view(-1, *factor.shape[-2:]) for factor in factors]
    counts, longest = [len(stack) for stack in stacks], max(stack.shape[2] for stack in stacks)
    padded = stacks[0].new_zeros(sum(counts), stacks[0].shape[1], longest)
    for part, stack in zip(padded.split(counts), stacks):
        part[:, :, : stack.shape[2]] = stack
    parts = orthonormalize(padded, epsilon).split(counts)
    return [part[:, :, : f.shape[-1]].view(f.shape) for part, f in zip(parts, factors)]


def orthonormalize_each(factors: Sequence[Tensor], epsilon: float, batch: bool) -> list[Tensor]:
    """
    Returns each entry of `factors`, a matrix `[rows, length]` or a stack of such matrices, with orthonormal rows.

    An `epsilon` above 0 fades out rows that add little to the rows before them. On a GPU, all matrices are padded and
    processed in one call, to save kernel launches, if they have the same number of rows, outnumber those rows, and
    have at most `_LARGEST_PADDED` values once padded. In all other cases, entries of equal shape are processed
    together only if `batch` is true.
    """
    ranks, count = {factor.shape[-2] for factor in factors}, sum(math.prod(factor.shape[:-2]) for factor in factors)
    if not factors[0].is_cpu and len(ranks) == 1 and count > min(ranks):
        if count * min(ranks) * max(factor.shape[-1] for factor in factors) <= _LARGEST_PADDED:
            return _orthonormalize_padded(factors, epsilon)
    if not batch:
        return [orthonormalize(factor, epsilon) for factor in factors]
    results: dict[int, Tensor] = {}
    for shape in dict.fromkeys(factor.shape for factor in factors):
        indices = [index for index, factor in enumerate(factors) if factor.shape == shape]
        results.update(zip(indices, orthonormalize(torch.stack([factors[index] for index in indices]), epsilon)))
    return [results[index] for index in range(len(factors))]


def next_start(factor: Tensor, random: Tensor) -> Tensor:
    """
    Returns the matrix from which PowerSGD's next power iteration starts: `factor`, normalized, plus a little noise.

    `factor` is this step's averaged right factor, and `random` holds Gaussian numbers of the same shape. Each row of
    `factor` is divided by its largest magnitude, and `1e-4 * random` is added. Without the noise, the start could be
    zero, or orthogonal to all later gradients, and the iteration would never recover from that.
    """
    peaks = factor.abs().amax(-1, keepdim=True).clamp_(min=torch.finfo(factor.dtype).tiny)
    return (factor / peaks).add_(random, alpha=1e-4)
