"""Decides which rail carries each region of a flat tensor between the nodes. A rail has one rank on each node."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise, zip_longest

from ..codecs.base import Codec
from ..runtime.topology import Topology
from .plan import FEWEST_VALUES, Region, regions_by_bounds
from .segment import Segment


# Whole rows are contiguous, and so cheap to copy. With fewer, their columns' scales would cost much.
_FEWEST_ROWS = 64


def _cut(region: Region, codecs: Sequence[Codec], most_regions: int, size: int) -> list[Region]:
    """Cuts between the rows of the matrix that `codecs` see, and between columns where that leaves far over `size`."""
    rows, columns = max(codec.fold(region.segment.shape) for codec in codecs)
    row, smallest = (columns, max(_FEWEST_ROWS * columns, FEWEST_VALUES)) if rows > 1 else (1, FEWEST_VALUES)
    count = min(most_regions, region.size // smallest)
    inner = [(region.start + region.size * index // count) // row * row for index in range(1, count)]
    cut = [region._replace(start=start, stop=stop) for start, stop in pairwise([region.start, *inner, region.stop])]
    return [narrow for each in cut for narrow in _cut_columns(each, row, size)] if rows > 1 else cut


def _cut_columns(region: Region, columns: int, size: int) -> list[Region]:
    """Cuts the region's whole rows between their columns, into rectangles of about `size` values."""
    first, last = -(-region.start // columns) * columns, region.stop // columns * columns
    count = min((last - first) // size, columns)
    if count < 2:
        return [region]
    edges, rows = [first + columns * index // count for index in range(count + 1)], (last - first) // columns
    middle = [region._replace(start=start, stop=stop, rows=rows, stride=columns) for start, stop in pairwise(edges)]
    return [each for each in (region._replace(stop=first), *middle, region._replace(start=last)) if each.size]


def spread_evenly(
    segments: Iterable[Segment], codecs: Sequence[Codec], topology: Topology, job: int
) -> list[list[Region]]:
    """Each rail's regions, so small that a job of `job` values uses all rails. No segment's cuts affect another."""
    rails = len(topology.rails)
    by_rail: list[list[Region]] = [[] for _ in range(rails)]
    loads = [0] * rails
    for whole in (Region(segment, 0, segment.size) for segment in segments):
        for region in _cut(whole, codecs, rails * math.ceil(whole.size / job), job // rails):
            rail = loads.index(min(loads))
            by_rail[rail].append(region)
            loads[rail] += region.size
    return by_rail


def spread_by_bounds(
    segments: Iterable[Segment], codecs: Sequence[Codec], topology: Topology, job: int
) -> list[list[Region]]:
    """As `spread_evenly`, but each rank's shard goes on that rank's rail. A region's owner is then a node."""
    by_rail: list[list[Region]] = [[] for _ in topology.rails]
    for segment in segments:
        shards = regions_by_bounds([segment])
        for regions, rail in zip(by_rail, topology.rails):
            by_node = [
                _cut(shards[rank]._replace(owner=node), codecs, math.ceil(segment.size / job), job // len(shards))
                for node, rank in enumerate(rail)
            ]
            # The nodes take turns, so that a job uses the link in both directions.
            regions += [region for region in chain(*zip_longest(*by_node)) if region is not None and region.size]
    return by_rail
