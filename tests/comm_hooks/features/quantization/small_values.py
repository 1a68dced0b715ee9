"""Gradients of which three values in four are small beside both their row and their column."""

import torch
import torch.distributed as dist

from ...training import noise


# Each half of the rows, which FSDP2 scales by itself, has large values in every column.
LARGE = torch.block_diag(*[torch.ones(16, 32)] * 4).repeat(2, 1).bool()


def uneven_and_even_gradients(step):
    """The ranks' gradients share a part, which the second tensor's has too."""
    gradient = 1 + noise((128, 128), step, dist.get_rank()) / 4
    return [gradient * torch.where(LARGE, 1, 1e-4), gradient]


def check_only_the_first_was_moved(said, uneven, even):
    small = uneven[~LARGE]
    assert abs(small.mean() / 1e-4 - 1) < 0.02 and small.std() < 0.3e-4, (small.mean(), small.std(), said)
    assert (even - sum(1 + noise((128, 128), 8, rank) / 4 for rank in range(2)) / 2).std() > 1e-3
    lines = [line for line in said if "16 bits from now on" in line]
    assert len(lines) == (dist.get_rank() == 0) and all("weights.0 " in line for line in lines)
