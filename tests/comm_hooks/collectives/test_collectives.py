"""The collectives alone: a process group, flat tensors and their segments, and no model."""

import math

import torch
import torch.distributed as dist
from parameterized import parameterized

from accelerate.comm_hooks.codecs.base import Codec
from accelerate.comm_hooks.collectives.segment import Segment
from accelerate.comm_hooks.collectives.selection import make_collective
from accelerate.comm_hooks.config.table import HOOKS
from accelerate.comm_hooks.runtime.executor import run_overlapped
from accelerate.comm_hooks.runtime.transport import Transport

from ..ranks import on_ranks
from ..training import ERROR, noise, relative_error, the_same_everywhere


CASES = [(name, size) for name, hook in HOOKS.items() if issubclass(hook.load(), Codec) for size in (2, 3)]
SHAPES = [(300, 70), (5,), (40, 3, 3, 16), (2000,), (0, 3), (64, 64)]
# Between two segments, and no collective's to touch.
GAP = 7


def segments_for(size):
    """The last is exact. Shards are uneven, and some are empty."""
    segments, offset = [], 0
    for key, shape in enumerate(SHAPES):
        bounds = tuple(math.prod(shape) * rank**2 // size**2 for rank in range(size + 1))
        segments.append(Segment(offset, shape, key, exact=shape is SHAPES[-1], bounds=bounds))
        offset += segments[-1].size + GAP
    return tuple(segments)


def values_of(rank, size):
    return noise((segments_for(size)[-1].span.stop,), rank)


def run_collective(name, method, overflow_at=None):
    """The result, and the bytes sent as a share of the tensor's."""
    rank, size, sent = dist.get_rank(), dist.get_world_size(), []
    flat = values_of(rank, size)
    if overflow_at is not None and rank == 1:
        flat[overflow_at] = math.inf
    collective = make_collective(Transport(dist.group.WORLD, sent.append), HOOKS[name].load()())
    run_overlapped(getattr(collective, method)(flat, segments_for(size)))
    for segment in segments_for(size)[:-1]:
        gap = slice(segment.span.stop, segment.span.stop + GAP)
        assert torch.equal(flat[gap], values_of(rank, size)[gap])
        flat[gap] = 0
    return flat, sum(sent) / flat.nbytes


def assert_close_by_segment(actual, expected, name, size):
    for segment in segments_for(size):
        bound = ERROR["no" if segment.exact else name]
        assert relative_error(segment.span.of(actual).double(), segment.span.of(expected).double()) < bound


def average(size):
    return sum(values_of(rank, size) for rank in range(size)) / size


@parameterized.expand(CASES)
def test_all_reduce_gives_all_ranks_the_same_average(name, size):
    results, sent = zip(*on_ranks(run_collective, name, "all_reduce", size=size))
    assert_close_by_segment(the_same_everywhere(results), average(size), name, size)
    ring = 2 * (size - 1) / size
    assert 0 < sum(sent) / size <= ring * (1 if name == "no" else 0.6)


@parameterized.expand(CASES)
def test_reduce_scatter_gives_each_rank_its_shard_among_zeros(name, size):
    results = [flat for flat, _ in on_ranks(run_collective, name, "reduce_scatter", size=size)]
    for rank, flat in enumerate(results):
        for before, _, after in (segment.split(flat, rank) for segment in segments_for(size)):
            assert not before.any() and not after.any()
    assert_close_by_segment(sum(results), average(size), name, size)


@parameterized.expand(CASES)
def test_reduce_scatter_shows_an_overflow_to_all_ranks_in_its_segment_alone(name, size):
    segments = segments_for(size)
    for flat, _ in on_ranks(run_collective, name, "reduce_scatter", segments[2].span.stop - 1, size=size):
        assert [bool(segment.span.of(flat).isfinite().all()) for segment in segments] == [1, 1, 0, 1, 1, 1]


@parameterized.expand(CASES)
def test_all_gather_gives_all_ranks_the_same_copy_of_each_shard(name, size):
    expected = torch.zeros_like(values_of(0, size))
    for rank in range(size):
        for segment in segments_for(size):
            segment.split(expected, rank)[1].copy_(segment.split(values_of(rank, size), rank)[1])
    results = [flat for flat, _ in on_ranks(run_collective, name, "all_gather", size=size)]
    assert_close_by_segment(the_same_everywhere(results), expected, name, size)
