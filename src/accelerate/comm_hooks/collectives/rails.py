"""
Divides the values of a flat tensor among the rails of a collective that averages within each machine first.

A rail is the ranks that have the same local rank, one on each node (machine). Each rail carries its part of the values
between the nodes.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise, zip_longest

from ..codecs.base import Codec
from ..runtime.topology import Topology
from .plan import FEWEST_VALUES, Region, regions_by_bounds
from .segment import Segment


# Matrices are cut between rows where possible, because whole rows are contiguous and so cheap to copy. A part keeps
# about this many rows or more, because a quantizer sends a scale for each column of each part.
_FEWEST_ROWS = 64


def _cut(region: Region, codecs: Sequence[Codec], most_regions: int, size: int) -> list[Region]:
    """
    Cuts `region`, a range of one tensor's values, into smaller regions that can travel separately.

    The region is first cut between the rows of the tensor, viewed as a matrix, into at most `most_regions` parts of
    about 64 rows or more. A part that still has `2 * size` values or more is then cut between its columns too. The
    matrix is the one with the most rows that any of `codecs` makes of the tensor. A matrix of one row may be cut
    anywhere.
    """
    rows, columns = max(codec.fold(region.segment.shape) for codec in codecs)
    row, smallest = (columns, max(_FEWEST_ROWS * columns, FEWEST_VALUES)) if rows > 1 else (1, FEWEST_VALUES)
    count = min(most_regions, region.size // smallest)
    inner = [(region.start + region.size * index // count) // row * row for index in range(1, count)]
    cut = [region._replace(start=start, stop=stop) for start, stop in pairwise([region.start, *inner, region.stop])]
    return [narrow for each in cut for narrow in _cut_columns(each, row, size)] if rows > 1 else cut


def _cut_columns(region: Region, columns: int, size: int) -> list[Region]:
    """
    Cuts `region`, a range of a matrix with `columns` columns, between its columns into rectangles of about `size`
    values.

    An incomplete row at either end becomes a region of its own. The region is returned uncut if its whole rows have
    fewer than `2 * size` values.
    """
    first, last = -(-region.start // columns) * columns, region.stop // columns * columns
    count = min((last - first) // size, columns)
    if count < 2:
        return [region]
    edges, rows = [first + columns * index // count for index in range(count + 1)], (last - first) // columns
    middle = [region._replace(start=start, stop=stop, rows=rows, stride=columns) for start, stop in pairwise(edges)]
    return [each for each in (region._replace(stop=first), *middle, region._replace(start=last)) if each.size]


def spread_evenly(
    segments: Iterable[Segment], codecs: Sequence[Codec], topology: Topology, job_size: int
) -> list[list[Region]]:
    """
    Divides the tensors `segments` evenly among the rails, for an all-reduce. Returns each rail's regions (parts of
    tensors).

    A rail is the ranks with the same local rank, one on each machine. Large tensors are cut so finely that every rail
    has work in each batch of `job_size` values that is sent together. `codecs` are the codecs in use, which decide how
    a tensor is viewed as a matrix for cutting. Where a tensor is cut does not depend on the other tensors.
    """
    rails = len(topology.rails)
    by_rail: list[list[Region]] = [[] for _ in range(rails)]
    loads = [0] * rails
    for whole in (Region(segment, 0, segment.size) for segment in segments):
        for region in _cut(whole, codecs, rails * math.ceil(whole.size / job_size), job_size // rails):
            rail = loads.index(min(loads))
            by_rail[rail].append(region)
            loads[rail] += region.size
    return by_rail


def spread_by_bounds(
    segments: Iterable[Segment], codecs: Sequence[Codec], topology: Topology, job_size: int
) -> list[list[Region]]:
    """
    Divides the tensors `segments` among the rails, for a reduce-scatter or an all-gather. Returns each rail's regions
    (parts of tensors).

    A rail is the ranks with the same local rank, one on each machine. The slice that a segment's `bounds` give to a
    rank goes on that rank's rail, cut into regions that suit batches of `job_size` values. `codecs` are the codecs in
    use, which decide how a tensor is viewed as a matrix for cutting. Each region's `owner` is the index of that rank's
    machine.
    """
    by_rail: list[list[Region]] = [[] for _ in topology.rails]
    for segment in segments:
        shards = regions_by_bounds([segment])
        for regions, rail in zip(by_rail, topology.rails):
            by_node = [
                _cut(
                    shards[rank]._replace(owner=node),
                    codecs,
                    math.ceil(segment.size / job_size),
                    job_size // len(shards),
                )
                for node, rank in enumerate(rail)
            ]
            # The nodes' regions are interleaved, so that each job sends in both directions of the link.
            regions += [region for region in chain(*zip_longest(*by_node)) if region is not None and region.size]
    return by_rail
