"""Fits weights whose gradients differ in size by orders of magnitude."""

from functools import cache

import torch
import torch.distributed as dist

from ...ranks import count_of, on_ranks
from ...training import (
    Dictated,
    accelerator_for,
    backward,
    fields_for,
    noise,
    the_same_everywhere,
)
from .traits import CODECS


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


def prepare(hook, **fields):
    accelerator = accelerator_for(fields_for(hook, bucket_cap_mb=25, **fields))
    model = Dictated([torch.empty_permuted(shape, order).zero_() for shape, order, _ in PARAMETERS.values()])
    return accelerator, *accelerator.prepare(model, adam_for(model))


def unexplained(hook, **fields):
    accelerator, model, optimizer = prepare(hook, **fields)
    return fit(model, optimizer), accelerator.comm_stats() if hook != "no" else None


@cache
def under_plain_ddp(size):
    return on_ranks(unexplained, "no", size=size)[0][0]


def check_every_weight_learns(hook, size, least_ratio, **fields):
    left, (stats, *_) = zip(*on_ranks(unexplained, hook, size=size, **fields))
    assert (
        stats["compression_ratio_between_nodes" if stats["bytes_between_nodes"] else "compression_ratio"] > least_ratio
    )
    plain = under_plain_ddp(count_of(size))
    excess = the_same_everywhere(left) - plain
    assert plain.max() < 0.02
    assert excess.max() < ALLOWED[CODECS[hook].format.bits], dict(zip(PARAMETERS, excess.tolist()))


def moved_without_a_gradient(hook, **fields):
    _, model, optimizer = prepare(hook, **fields)
    idle = [picked(shape, dimensions) > 0 for shape, _, dimensions in PARAMETERS.values()]
    if not CODECS[hook].format.rotates:
        idle = [lines | (noise(lines.shape, 0) > 1) for lines in idle]
    for step in range(2):
        backward(model, [noise(unused.shape, step, dist.get_rank()) * ~unused for unused in idle])
        optimizer.step()
    moved = {name: (w[unused], w[~unused]) for name, w, unused in zip(PARAMETERS, model.parameters(), idle)}
    assert all(others.abs().mean() > 0.1 for _, others in moved.values())
    return [name for name, (unused, _) in moved.items() if unused.any()]
