"""PowerSGD's algebra. Factors are `[rank, length]`: that way round, a skinny product is several times faster."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


_LARGEST_PADDED = 2**23


def _gram_schmidt(factors: Tensor) -> tuple[Tensor, Tensor]:
    """
    Orthonormal rows, and the length of what each added. A row is projected twice, which leaves it orthogonal to the
    others unless it is as short as rounding error. Such a row becomes zero.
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
    Orthonormal rows with the span of those of `factors`, `[..., rank, length]`. Householder reflections never divide
    by a row's norm, so zero or dependent rows are no special case. With `epsilon`, a row fades out as its share
    falls below `epsilon` times the largest.
    """
    # cuSOLVER takes a batch one matrix at a time.
    if factors.dim() == 3 and not factors.is_cpu and factors.shape[1] < len(factors):
        rows, lengths = _gram_schmidt(factors)
    else:
        basis, triangle = torch.linalg.qr(factors.mT)
        rows, lengths = (
            basis.mT.contiguous(),
            triangle.diagonal(dim1=-2, dim2=-1),
        )
    if epsilon:
        shares = lengths.abs().clamp(min=torch.finfo(rows.dtype).tiny)
        rows.mul_((shares / (shares + epsilon * shares.amax(-1, keepdim=True))).unsqueeze(-1))
    return rows


def _orthonormalize_padded(factors: Sequence[Tensor], epsilon: float) -> list[Tensor]:
    """Takes factors and stacks of factors of one rank together. Zeros make their lengths equal, and change nothing."""
    stacks = [factor.view(-1, *factor.shape[-2:]) for factor in factors]
    counts, longest = [len(stack) for stack in stacks], max(stack.shape[2] for stack in stacks)
    padded = stacks[0].new_zeros(sum(counts), stacks[0].shape[1], longest)
    for part, stack in zip(padded.split(counts), stacks):
        part[:, :, : stack.shape[2]] = stack
    parts = orthonormalize(padded, epsilon).split(counts)
    return [part[:, :, : f.shape[-1]].view(f.shape) for part, f in zip(parts, factors)]


def orthonormalize_each(factors: Sequence[Tensor], epsilon: float, batch: bool) -> list[Tensor]:
    """Each of `factors` may be a stack. With `batch`, a CPU takes those of one shape together."""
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
    Where the next power iteration starts. The trace of `random` keeps it from being zero, or orthogonal to all later
    gradients, which it would never recover from.
    """
    peaks = factor.abs().amax(-1, keepdim=True).clamp_(min=torch.finfo(factor.dtype).tiny)
    return (factor / peaks).add_(random, alpha=1e-4)
