"""Models that are hard on DDP. Each maps 24 features to 24, as `mlp` does."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from accelerate.utils import is_torch_version

from .training import mlp


class Tied(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(90, 24, sparse=sparse), nn.Linear(24, 90)
        if not sparse:
            self.head.weight = self.embedding.weight

    def forward(self, inputs):
        return self.head(inputs + self.embedding((inputs[:, 0].abs() * 20).long()))[:, :24]


class Awkward(nn.Module):
    """Scalar, empty, frozen, complex, transposed, strided and channels-last parameters, of several types."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scalar, self.empty = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.ones(0, 3))
        self.frozen = nn.Parameter(torch.ones(24), requires_grad=False)
        # On gloo, the DDP of older versions cannot broadcast a complex parameter.
        self.phase = nn.Parameter(torch.randn(24, dtype=torch.complex64)) if is_torch_version(">=", "2.13") else 1
        self.transposed = nn.Parameter(torch.randn(48, 24).T / 5)
        self.strided = nn.Parameter((torch.randn(48, 48) / 7)[:, ::2])
        self.conv = nn.Conv2d(6, 24, 3, padding=1).to(memory_format=torch.channels_last)
        self.wide = nn.Linear(96, 24).double()

    def forward(self, inputs):
        hidden = (inputs * self.frozen * self.scalar * self.phase).real @ self.transposed @ self.strided
        hidden = self.conv(hidden.view(-1, 6, 2, 2)).flatten(1) + self.empty.sum()
        return self.wide(hidden.double()).float()


class Branching(nn.Module):
    """The branch is used by no rank, by one, and by all, in turn."""

    def __init__(self):
        super().__init__()
        self.trunk, self.branch, self.calls = mlp(), mlp(), 0

    def forward(self, inputs):
        self.calls += 1
        used = (False, dist.get_rank() == 0, True)[self.calls % 3]
        return self.trunk(inputs) + (self.branch(inputs.flip(0)) if used else 0)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.inner, self.reentrant = mlp(), reentrant

    def forward(self, inputs):
        return checkpoint(self.inner[1:], self.inner[0](inputs), use_reentrant=self.reentrant)
