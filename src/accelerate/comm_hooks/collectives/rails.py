"""Decides which rail carries each piece of a flat tensor between the nodes. A rail has one rank on each node."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise, zip_longest

from ..codecs.base import Codec
from ..runtime.topology import Topology
from .plan import SMALLEST_PART, Piece, pieces_by_bounds
from .segment import Segment


# Whole rows lie in one stretch of memory, which is cheap to copy. With fewer, their columns' scales would cost much.
_FEWEST_ROWS = 64


def _cut(piece: Piece, codecs: Sequence[Codec], most_parts: int, share: int) -> list[Piece]:
    """Parts of the matrix that `codecs` see: whole rows, unless those would be far more than `share` values."""
    rows, columns = max(codec.fold(piece.segment.shape) for codec in codecs)
    row, smallest = (columns, max(_FEWEST_ROWS * columns, SMALLEST_PART)) if rows > 1 else (1, SMALLEST_PART)
    count = min(most_parts, piece.size // smallest)
    inner = [(piece.start + piece.size * index // count) // row * row for index in range(1, count)]
    parts = [piece._replace(start=start, stop=stop) for start, stop in pairwise([piece.start, *inner, piece.stop])]
    return [strip for part in parts for strip in (_strips(part, row, share) if rows > 1 else [part])]


def _strips(piece: Piece, columns: int, share: int) -> list[Piece]:
    """Cuts the piece's whole rows between their columns, into rectangles of about `share` values."""
    first, last = -(-piece.start // columns) * columns, piece.stop // columns * columns
    count = min((last - first) // share, columns)
    if count < 2:
        return [piece]
    edges, rows = [first + columns * index // count for index in range(count + 1)], (last - first) // columns
    strips = [piece._replace(start=start, stop=stop, rows=rows, stride=columns) for start, stop in pairwise(edges)]
    return [part for part in (piece._replace(stop=first), *strips, piece._replace(start=last)) if part.size]


def spread_evenly(segments: Iterable[Segment], codecs: Sequence[Codec], rails: int, job: int) -> list[list[Piece]]:
    """Each rail's pieces, none of much more than its share of `job` values. A segment's cuts depend on it alone."""
    shares: list[list[Piece]] = [[] for _ in range(rails)]
    loads = [0] * rails
    for segment in (segment for segment in segments if segment.size):
        for piece in _cut(
            Piece(segment, 0, segment.size), codecs, rails * math.ceil(segment.size / job), job // rails
        ):
            rail = loads.index(min(loads))
            shares[rail].append(piece)
            loads[rail] += piece.size
    return shares


def spread_by_bounds(
    segments: Iterable[Segment], codecs: Sequence[Codec], topology: Topology, job: int
) -> list[list[Piece]]:
    """As `spread_evenly`, but each rank's shard goes on that rank's rail. A piece's owner is then a node."""
    shares: list[list[Piece]] = [[] for _ in topology.rails]
    for segment in (segment for segment in segments if segment.size):
        shards = pieces_by_bounds([segment])
        for share, rail in zip(shares, topology.rails):
            by_node = [
                _cut(shards[rank]._replace(owner=node), codecs, math.ceil(segment.size / job), job // len(shards))
                for node, rank in enumerate(rail)
            ]
            # The nodes take turns, so that a job uses the link in both directions.
            share += [piece for piece in chain(*zip_longest(*by_node)) if piece is not None and piece.size]
    return shares
