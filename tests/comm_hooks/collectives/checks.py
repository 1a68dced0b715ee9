"""A check of the collectives that a feature repeats with its own codecs."""

import math

import torch.distributed as dist

from accelerate.comm_hooks.collectives.segment import Segment
from accelerate.comm_hooks.collectives.selection import make_collective
from accelerate.comm_hooks.config.table import HOOKS
from accelerate.comm_hooks.runtime.executor import run_overlapped
from accelerate.comm_hooks.runtime.topology import Topology
from accelerate.comm_hooks.runtime.transport import Transport

from ..ranks import on_ranks
from ..training import ERROR, noise, relative_error


def split_at_shard(segment, flat, rank):
    """Views of the segment's values before `rank`'s shard, in it, and after it."""
    return flat[segment.indices].tensor_split(segment.bounds[rank : rank + 2])


def in_many_jobs(name, within_node, method):
    """The error of this rank's shard, for tensors that two levels cut into several pieces a rank."""
    rank, size, segments, offset = dist.get_rank(), dist.get_world_size(), [], 0
    for key, shape in enumerate([(2100, 601), (700_001,), (9, 200_003), (90, 90)]):
        bounds = tuple(math.prod(shape) * edge // size for edge in range(size + 1))
        segments.append(Segment(offset, shape, key, bounds=bounds))
        offset += segments[-1].size
    flat, exact = noise((offset,), rank), noise((offset,), rank) / size
    dist.all_reduce(exact)
    sent, topology = [], Topology.discover(dist.group.WORLD, flat.device)
    transport = Transport(dist.group.WORLD, topology, lambda *amounts: sent.append(sum(amounts)))
    collective = make_collective(transport, HOOKS[name].implementation()(), within_node=within_node)
    run_overlapped(getattr(collective, method)(flat, tuple(segments)))
    # Not even the wide matrix travels in one piece, for which a rank would need several copies' memory.
    assert max(sent) < 4 * 10**6
    return max(
        relative_error(*(split_at_shard(segment, values, rank)[1] for values in (flat, exact))) for segment in segments
    )


def check_rounding_within_a_node(name, within_node, layout, method):
    within = ERROR["no" if within_node == "exact" else within_node]
    for error in on_ranks(in_many_jobs, name, within_node, method, size=layout):
        assert max(within, ERROR[name]) / 100 < error < ERROR[name] + within, error
