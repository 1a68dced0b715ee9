"""Sees scattered spans of a bucket as one run of a codec's blocks, and packs what they encode to into a message."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..codecs.base import Codec
from ..layout import Span


def even_ranges(start: int, stop: int, longest: int) -> Iterator[tuple[int, int]]:
    count = math.ceil((stop - start) / max(longest, 1))
    return pairwise(start + (stop - start) * index // max(count, 1) for index in range(count + 1))


class BlockRun:
    """
    Each span starts a block and is padded with zeros, so that no block depends on a neighbour in the bucket. Every
    rank gets `shard` blocks. `groups` is either one list of spans, to be shared out evenly, or a list for each rank.
    """

    def __init__(self, block: int, groups: Sequence[Sequence[Span]], ranks: int, chunk: int) -> None:
        self.block = block
        longest = max(sum(math.ceil(span.size / block) for span in spans) for spans in groups)
        self.shard = longest if len(groups) == ranks else math.ceil(longest / ranks)
        self._spans = [span for spans in groups for span in spans]
        self._positions = []
        # Whether chunks keep to one rank's shard, and so can be encoded straight into the message.
        self.by_shard = ranks == 1 or self.shard * block >= chunk // 4
        cuts = {self.shard * rank for rank in (range(ranks + 1) if self.by_shard else (0, ranks))}
        for index, spans in enumerate(groups):
            first = index * self.shard
            for span in spans:
                self._positions.append(first * block)
                # A chunk that lies inside one span needs no copy.
                if span.size >= chunk // 16:
                    cuts |= {first, first + span.size // block}
                first += math.ceil(span.size / block)
        self.chunks = [part for edges in pairwise(sorted(cuts)) for part in even_ranges(*edges, chunk // block)]

    def _pieces(self, buffer: Tensor, first: int, last: int) -> list[tuple[Tensor, int]]:
        """The views of `buffer` in blocks `first:last`, each with its offset there."""
        start, stop = first * self.block, last * self.block
        pieces = []
        for index in range(max(bisect_right(self._positions, start) - 1, 0), bisect_right(self._positions, stop)):
            position, span = self._positions[index], self._spans[index]
            low, high = max(start, position), min(stop, position + span.size)
            if low < high:
                pieces.append((buffer[span.start + low - position : span.start + high - position], low - start))
        return pieces

    def read(self, buffer: Tensor, first: int, last: int, staging: Tensor) -> Tensor:
        """Blocks `first:last`, in `staging` unless the bucket holds them just so."""
        pieces = self._pieces(buffer, first, last)
        if _fills(pieces, staging):
            return pieces[0][0].view_as(staging)
        flat = staging.view(-1)
        if sum(len(piece) for piece, _ in pieces) < len(flat):
            flat.zero_()
        for piece, offset in pieces:
            flat[offset : offset + len(piece)] = piece
        return staging

    def destination(self, buffer: Tensor, first: int, last: int, staging: Tensor) -> Tensor:
        """Where to put blocks `first:last`. If that is `staging`, they still have to be written."""
        pieces = self._pieces(buffer, first, last)
        return pieces[0][0].view_as(staging) if _fills(pieces, staging) else staging

    def write(self, buffer: Tensor, first: int, values: Tensor) -> None:
        flat = values.view(-1)
        for piece, offset in self._pieces(buffer, first, first + len(values)):
            piece.copy_(flat[offset : offset + len(piece)])


def _fills(pieces: list[tuple[Tensor, int]], staging: Tensor) -> bool:
    return len(pieces) == 1 and pieces[0][0].dtype == staging.dtype and len(pieces[0][0]) == staging.numel()


class Message:
    """`data`, a row of bytes for each rank, and `planes`: for each lane, views `[rows, blocks, _]` of those bytes."""

    def __init__(self, lanes: Sequence[tuple[Codec, BlockRun]], rows: int, device: torch.device) -> None:
        def aligned(size: int) -> int:
            return math.ceil(size / 8) * 8

        sizes = [run.shard * width * dtype.itemsize for codec, run in lanes for dtype, width in codec.planes]
        self.data = torch.empty(rows, sum(map(aligned, sizes)), dtype=torch.uint8, device=device)
        sections = (part[:, :size] for part, size in zip(self.data.split(list(map(aligned, sizes)), dim=1), sizes))
        self.planes = [
            [next(sections).view(dtype).unflatten(1, (run.shard, width)) for dtype, width in codec.planes]
            for codec, run in lanes
        ]
