"""PowerSGD's algebra. Factors are `[rank, length]`: that way round, a skinny product is several times faster."""

from collections.abc import Sequence

import torch
from torch import Tensor


def orthonormalize(factors: Tensor, epsilon: float = 0.0) -> Tensor:
    """
    Orthonormal rows with the span of those of `factors`, `[..., rank, length]`. Householder reflections never divide
    by a row's norm, so zero or dependent rows are no special case. With `epsilon`, a row fades out as its share
    falls below `epsilon` times the largest.
    """
    basis, triangle = torch.linalg.qr(factors.mT)
    rows = basis.mT.contiguous()
    if epsilon:
        shares = triangle.diagonal(dim1=-2, dim2=-1).abs().clamp(min=torch.finfo(rows.dtype).tiny)
        rows.mul_((shares / (shares + epsilon * shares.amax(-1, keepdim=True))).unsqueeze(-1))
    return rows


def orthonormalize_each(factors: Sequence[Tensor], epsilon: float, batch: bool) -> list[Tensor]:
    if not batch:
        return [orthonormalize(factor, epsilon) for factor in factors]
    results: dict[int, Tensor] = {}
    for shape in dict.fromkeys(factor.shape for factor in factors):
        indices = [index for index, factor in enumerate(factors) if factor.shape == shape]
        results.update(zip(indices, orthonormalize(torch.stack([factors[index] for index in indices]), epsilon)))
    return [results[index] for index in range(len(factors))]


def next_start(factor: Tensor, random: Tensor) -> Tensor:
    """
    Where the next power iteration starts. The trace of `random` keeps it from being zero, or orthogonal to all later
    gradients, which it would never recover from.
    """
    peaks = factor.abs().amax(-1, keepdim=True).clamp_(min=torch.finfo(factor.dtype).tiny)
    return (factor / peaks).add_(random, alpha=1e-4)
