"""Fits weights whose gradients differ in size by orders of magnitude."""

import torch
import torch.distributed as dist

from ...training import noise


STEPS = 60
# A parameter's shape, its dimensions from outermost to innermost in memory, and those along which sizes differ.
PARAMETERS = {
    "rows": ((64, 48), (0, 1), [0]),
    "columns": ((64, 48), (0, 1), [1]),
    "rows and columns": ((64, 48), (0, 1), [0, 1]),
    "transposed": ((64, 48), (1, 0), [0, 1]),
    "output channels": ((24, 16, 3, 3), (0, 1, 2, 3), [0]),
    "input channels": ((24, 16, 3, 3), (0, 1, 2, 3), [1]),
    "channels last": ((24, 16, 3, 3), (0, 2, 3, 1), [0, 1]),
    "kernel positions": ((24, 16, 3, 3), (0, 2, 3, 1), [2, 3]),
    "experts": ((3, 40, 32), (0, 1, 2), [0, 2]),
    "adapter down": ((8, 512), (0, 1), [0, 1]),
    "adapter up": ((512, 8), (0, 1), [0, 1]),
    "rank one": ((2000, 1), (0, 1), [0]),
    "long vector": ((5000,), (0,), [0]),
    "positions": ((1, 50, 64), (0, 1, 2), [1, 2]),
}
# By bits, the share of the variance that a hook may leave beyond plain DDP's. Weights that do not learn leave all.
ALLOWED = {8: 0.002, 4: 0.004, 2: 0.01, 1: 0.02}


def picked(shape, dimensions):
    """For each value, along how many of `dimensions` it lies on one line in eight."""
    indices = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    return sum((indices[dimension] % 8 == 1).int() for dimension in dimensions)


def adam_for(model):
    return torch.optim.Adam(model.parameters(), lr=0.2, betas=(0.7, 0.99))


def fit(model, optimizer, values_of=torch.Tensor.detach):
    """The variance that is left in each parameter's weights with the smallest gradients."""
    weights, schedule = list(model.parameters()), torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    targets = [noise(weight.shape, index) for index, weight in enumerate(weights)]
    sizes = [1000.0 ** picked(shape, dimensions) for shape, _, dimensions in PARAMETERS.values()]
    for step in range(STEPS):
        misses = [values_of(w) - t + 0.3 * noise(t.shape, step, dist.get_rank()) for w, t in zip(weights, targets)]
        model.zero_grad()
        model([size * miss for size, miss in zip(sizes, misses)]).backward()
        optimizer.step()
        schedule.step()
    return torch.stack([(values_of(w) - t)[size == 1].square().mean() for w, t, size in zip(weights, targets, sizes)])
