"""The collectives alone: a process group, flat tensors and their segments, and no model."""

import math

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized

from accelerate.comm_hooks.codecs.base import Codec
from accelerate.comm_hooks.collectives.segment import Segment
from accelerate.comm_hooks.collectives.selection import make_collective
from accelerate.comm_hooks.config.table import HOOKS
from accelerate.comm_hooks.runtime.executor import run_overlapped
from accelerate.comm_hooks.runtime.topology import Topology
from accelerate.comm_hooks.runtime.transport import Transport

from ..ranks import (
    THREE_BY_TWO,
    TWO_BY_TWO,
    count_of,
    on_ranks,
)
from ..training import (
    ALL_HOOKS,
    ERROR,
    noise,
    relative_error,
    the_same_everywhere,
)
from ..traits import traits_of
from .checks import check_rounding_within_a_node, split_at_shard


NAMES = [name for name in ("no", *ALL_HOOKS) if issubclass(HOOKS[name].implementation(), Codec)]
CASES = [(name, size) for name in NAMES for size in (2, 3, TWO_BY_TWO)]
CASES += [(name, size) for name in NAMES if not traits_of(name).is_variant for size in (THREE_BY_TWO, "ababab")]
SHAPES = [(300, 70), (5,), (40, 3, 3, 16), (2000,), (0, 3), (64, 64)]
# Between two segments, and no collective's to touch.
GAP = 7


def segments_for(size):
    """The last is exact. Shards are uneven, and some are empty."""
    segments, offset, size = [], 0, count_of(size)
    for key, shape in enumerate(SHAPES):
        bounds = tuple(math.prod(shape) * rank**2 // size**2 for rank in range(size + 1))
        segments.append(Segment(offset, shape, key, exact=shape is SHAPES[-1], bounds=bounds))
        offset += segments[-1].size + GAP
    return tuple(segments)


def values_of(rank, size):
    return noise((segments_for(size)[-1].indices.stop,), rank)


def run_collective(name, method, overflow_at=None):
    """The result, and the bytes sent within the node and to others, as shares of the tensor's."""
    rank, size, sent = dist.get_rank(), dist.get_world_size(), []
    flat = values_of(rank, size)
    if overflow_at is not None and rank == 1:
        flat[overflow_at] = math.inf
    topology = Topology.discover(dist.group.WORLD, flat.device)
    transport = Transport(dist.group.WORLD, topology, lambda *amounts: sent.append(amounts))
    collective = make_collective(transport, HOOKS[name].implementation()())
    run_overlapped(getattr(collective, method)(flat, segments_for(size)))
    for segment in segments_for(size)[:-1]:
        gap = slice(segment.indices.stop, segment.indices.stop + GAP)
        assert torch.equal(flat[gap], values_of(rank, size)[gap])
        flat[gap] = 0
    return flat, torch.tensor(sent).sum(0) / flat.nbytes


def assert_close_by_segment(actual, expected, name, size):
    for segment in segments_for(size):
        bound = ERROR["no" if segment.exact else name]
        assert relative_error(actual[segment.indices].double(), expected[segment.indices].double()) < bound


def average(size):
    return sum(values_of(rank, size) for rank in range(count_of(size))) / count_of(size)


@parameterized.expand(CASES)
def test_all_reduce_gives_all_ranks_the_same_average(name, size):
    results, sent = zip(*on_ranks(run_collective, name, "all_reduce", size=size))
    assert_close_by_segment(the_same_everywhere(results), average(size), name, size)
    # All ranks together send what a ring of them would, or over the slow link what a ring of machines would.
    within, between = sum(sent)
    slow, parties = (within, size) if isinstance(size, int) else (between, len(set(size)))
    assert 0 < slow <= 2 * (parties - 1) * (1 if name == "no" else 0.6)
    assert (between == 0) == isinstance(size, int)


@parameterized.expand(CASES)
def test_reduce_scatter_gives_each_rank_its_shard(name, size):
    results = [flat for flat, _ in on_ranks(run_collective, name, "reduce_scatter", size=size)]
    for rank, flat in enumerate(results):
        for before, _, after in (split_at_shard(segment, flat, rank) for segment in segments_for(size)):
            before.zero_(), after.zero_()
    assert_close_by_segment(sum(results), average(size), name, size)


@parameterized.expand(CASES)
def test_reduce_scatter_shows_an_overflow_to_its_owner_in_its_segment_alone(name, size):
    segments = segments_for(size)
    results = on_ranks(run_collective, name, "reduce_scatter", segments[2].indices.stop - 1, size=size)
    finite = [
        all(split_at_shard(segment, flat, rank)[1].isfinite().all() for rank, (flat, _) in enumerate(results))
        for segment in segments
    ]
    assert finite == [1, 1, 0, 1, 1, 1]


@parameterized.expand(CASES)
def test_all_gather_gives_all_ranks_the_same_copy_of_each_shard(name, size):
    expected = torch.zeros_like(values_of(0, size))
    for rank in range(count_of(size)):
        for segment in segments_for(size):
            split_at_shard(segment, expected, rank)[1].copy_(split_at_shard(segment, values_of(rank, size), rank)[1])
    results = [flat for flat, _ in on_ranks(run_collective, name, "all_gather", size=size)]
    assert_close_by_segment(the_same_everywhere(results), expected, name, size)


@pytest.mark.parametrize("method", ["all_reduce", "reduce_scatter"])
@pytest.mark.parametrize("within_node", ["exact", "bf16"])
def test_two_levels_round_within_a_node_only_as_asked(within_node, method):
    check_rounding_within_a_node("no", within_node, "abba", method)


def many_jobs_of_tiny_values(name):
    """The number of jobs, which bounds the memory in flight, and the error."""
    flat = noise((2**21,), dist.get_rank()) * 1e-9
    dist.all_reduce(exact := flat / dist.get_world_size())
    transport = Transport(dist.group.WORLD, Topology.discover(dist.group.WORLD, flat.device))
    jobs = list(
        make_collective(transport, HOOKS[name].implementation()()).all_reduce(flat, (Segment(0, (2048, 1024), 0),))
    )
    run_overlapped(jobs)
    return len(jobs), relative_error(flat, exact)


def test_scaling_leaves_a_large_tensor_in_as_many_jobs():
    (scaled, error), (plain, _) = (on_ranks(many_jobs_of_tiny_values, n, size=TWO_BY_TWO)[0] for n in ("fp16", "bf16"))
    assert scaled == plain > 1 and ERROR["fp16"] / 100 < error < ERROR["fp16"]
