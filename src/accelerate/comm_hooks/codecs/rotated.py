"""Two bits a value: a random rotation makes any block look Gaussian, and four levels then fit it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .base import Codec, block_peaks
from .packing import CRUMBS
from .seeding import generator_for


_BLOCK = 64
# One round of signs and a Hadamard transform leaves a sparse block with the same error whatever the signs are.
_ROUNDS = 3
_GAIN = 8**_ROUNDS
# Values and rotations are small integers, so products are exact: in any order, with any BLAS, and in TF32.
_GRID = 2048
# Senders beyond this many share rotations, which bounds the cost of drawing them.
_ROTATIONS = 17


def draw_rotations(seed: int, step: int, count: int, device: torch.device) -> Tensor:
    """`count` integer matrices, each `_GAIN` times a rotation."""
    cpu = torch.device("cpu")
    hadamard = torch.ones(1, 1, dtype=torch.float32, device=cpu)
    while len(hadamard) < _BLOCK:
        hadamard = torch.cat([torch.cat([hadamard, hadamard], 1), torch.cat([hadamard, -hadamard], 1)])
    bits = torch.randint(2, (_ROUNDS, count, _BLOCK, 1), generator=generator_for(seed, step), device=cpu)
    first, *others = (2 * bits - 1) * hadamard
    for other in others:
        first = first @ other
    return first.to(device, non_blocking=True)


def _rotate(blocks: Tensor, rotations: Tensor) -> Tensor:
    """`[senders, blocks, 64] @ [senders, 64, 64]`."""
    # A model may span several devices.
    rotations = rotations.to(blocks.device)
    if not (blocks.is_cpu and len(blocks) == 1 and blocks.shape[1] >= 1024 and torch.backends.mkldnn.is_available()):
        return blocks @ rotations
    # The same product as a convolution, which the dilation sends to oneDNN: twice as fast as MKL on AMD's CPUs.
    image, kernel = blocks[None].permute(0, 3, 1, 2), rotations[0].T[:, :, None, None]
    return torch.nn.functional.conv2d(image, kernel, dilation=2).permute(0, 2, 3, 1)[0].contiguous()


class Int2Codec(Codec):
    """
    2.25 bits a value. A block's scale makes the error orthogonal to the block, so it averages to zero over steps.

    The error of a block is about 0.36 of its norm, and never more than 1.0 of it plus `2**-113`.
    """

    block = _BLOCK
    planes = ((torch.uint8, 16), (torch.bfloat16, 1))

    def __init__(self, seed: int, step: int, senders: int, device: torch.device) -> None:
        rotations = draw_rotations(seed, step, min(senders, _ROTATIONS), device)
        self._rotations = rotations[torch.arange(senders, device=device) % len(rotations)]

    def encode(self, values: Tensor, planes: Sequence[Tensor], scratch: Tensor, sender: int) -> None:
        peaks = block_peaks(values, scratch).clamp_(min=torch.finfo(torch.float32).tiny)
        grid = torch.div(values, peaks, out=scratch).mul_(_GRID).round_()
        # The clamp spares a block of zeros from 0 / 0. Any other block's norm is at least 1.
        norms = torch.linalg.vector_norm(grid, dim=-1, keepdim=True)
        rotated = _rotate(grid[None], self._rotations[sender : sender + 1])[0]
        # The best four even levels for a Gaussian lie one standard deviation apart.
        deviations = norms.clamp(min=1).mul_(_GAIN / _BLOCK**0.5)
        lower = torch.div(rotated, deviations, out=scratch).floor_().clamp_(-2, 1)
        CRUMBS.pack(lower.to(torch.int8), planes[0])
        overlaps = lower.add_(0.5).mul_(rotated).sum(-1, keepdim=True).mul_(2 * _GRID).clamp_(min=1)
        planes[1].copy_(norms.square_().mul_(_GAIN).div_(overlaps).mul_(peaks))

    def decode(self, planes: Sequence[Tensor], out: Tensor, senders: range, factor: float = 1.0) -> None:
        # The levels are -3, -1, 1 and 3 half steps.
        half_step = CRUMBS.gain // 2
        levels = CRUMBS.unpack(planes[0]).add_(half_step)
        scales = planes[1].float().mul_(factor / (_GAIN * half_step))
        inverses = self._rotations[senders.start : senders.stop].mT
        # A CPU gains from taking one sender at a time, and a GPU from few kernels.
        for rows in [slice(row, row + 1) for row in range(len(out))] if out.is_cpu else [slice(None)]:
            torch.mul(_rotate(out[rows].copy_(levels[rows]), inverses[rows]), scales[rows], out=out[rows])
