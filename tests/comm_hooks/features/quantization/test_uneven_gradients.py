"""Under Adam and an INT hook, a weight with a small gradient learns as it does under plain DDP."""

from functools import cache

import torch
import torch.distributed as dist
from parameterized import parameterized

from ...ranks import THREE_BY_TWO, TWO_BY_TWO, count_of, on_ranks
from ...training import Dictated, accelerator_for, exchange, fields_for, noise, the_same_everywhere
from .traits import CODECS
from .uneven import ALLOWED, PARAMETERS, adam_for, fit, picked


# Whole gradients on two ranks are rounded once, as sharded ones are. On more they are rounded twice.
CASES = [(hook, 2, row % 2 == 0) for row, hook in enumerate(CODECS)]
CASES += [("int8", 3, False), ("int4", 4, False), ("int2", 3, False), ("int1", 3, True)]
CASES += [("int4", TWO_BY_TWO, True), ("int2", TWO_BY_TWO, False), ("int1", THREE_BY_TWO, False)]


def prepare(hook, sharded):
    accelerator = accelerator_for(fields_for(hook, shard_optimizer=sharded, bucket_cap_mb=25))
    model = Dictated([torch.empty_permuted(shape, order).zero_() for shape, order, _ in PARAMETERS.values()])
    return accelerator, *accelerator.prepare(model, adam_for(model))


def unexplained(hook, sharded):
    accelerator, model, optimizer = prepare(hook, sharded)
    left, stats = fit(model, optimizer), accelerator.comm_stats()
    ratio = stats["compression_ratio_between_nodes" if stats["bytes_between_nodes"] else "compression_ratio"]
    assert hook == "no" or ratio > (1.3 if sharded else 2.5)
    return left


@cache
def under_plain_ddp(size):
    return on_ranks(unexplained, "no", False, size=size)[0]


@parameterized.expand(CASES)
def test_every_weight_learns(hook, size, sharded):
    excess = the_same_everywhere(on_ranks(unexplained, hook, sharded, size=size)) - under_plain_ddp(size)
    assert under_plain_ddp(size).max() < 0.02
    assert excess.max() < ALLOWED[CODECS[hook].format.bits], dict(zip(PARAMETERS, excess.tolist()))


def moved_without_a_gradient(hook, sharded):
    _, model, optimizer = prepare(hook, sharded)
    idle = [picked(shape, dimensions) > 0 for shape, _, dimensions in PARAMETERS.values()]
    if not CODECS[hook].format.rotates:
        idle = [lines | (noise(lines.shape, 0) > 1) for lines in idle]
    for step in range(2):
        exchange(model, [noise(unused.shape, step, dist.get_rank()) * ~unused for unused in idle])
        optimizer.step()
    moved = {name: (w[unused], w[~unused]) for name, w, unused in zip(PARAMETERS, model.parameters(), idle)}
    assert all(others.abs().mean() > 0.1 for _, others in moved.values())
    return [name for name, (unused, _) in moved.items() if unused.any()]


@parameterized.expand(CASES)
def test_what_is_zero_on_every_rank_stays_zero(hook, size, sharded):
    assert on_ranks(moved_without_a_gradient, hook, sharded, size=size) == [[]] * count_of(size)
