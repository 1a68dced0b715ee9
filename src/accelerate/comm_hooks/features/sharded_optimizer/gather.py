"""Gathers tensors that do not share one flat buffer, such as weights, without rounding."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from ...codecs.cast import EXACT
from ...collectives.segment import Segment
from ...collectives.selection import for_shards, make_collective, runs_hierarchically
from ...runtime.batched import copy_each
from ...runtime.executor import Job
from ...runtime.transport import Transport


_Bounds = tuple[int, ...]


class Sharded(NamedTuple):
    """A vector of which rank `r` holds `flat[bounds[r]:bounds[r + 1]]`. `own` is this rank's part."""

    flat: Tensor
    bounds: _Bounds
    own: Tensor


def _layout(
    all_bounds: tuple[_Bounds, ...], width: int, rank: int
) -> tuple[tuple[Segment, ...], list[int], list[int]]:
    """The segments of tensors side by side, their sizes, and `rank`'s shards' edges. A value is `width` reals."""
    sizes = [width * bounds[-1] for bounds in all_bounds]
    segments = tuple(
        Segment(offset, (size,), bounds=tuple(width * edge for edge in bounds))
        for offset, size, bounds in zip(accumulate(sizes, initial=0), sizes, all_bounds)
    )
    return segments, sizes, [each.offset + edge for each in segments for edge in each.bounds[rank : rank + 2]]


class ExactGather:
    """Makes the jobs that give every rank the values that one rank holds."""

    def __init__(self, transport: Transport, within_node: str) -> None:
        self._transport = transport
        self._collective = make_collective(transport, EXACT, within_node=for_shards(within_node))
        self._collective.connect()
        self._layout = cache(_layout)
        self._is_hierarchical = runs_hierarchically(transport.topology, within_node)

    def gather(self, sharded: Sequence[Sharded], then: Callable[[], object]) -> Iterator[Job]:
        """Fills in the other ranks' parts of each vector. All must have one type."""
        width, rank = 1 + sharded[0][0].is_complex(), self._transport.rank
        flats, bounds, own = map(list, zip(*sharded))
        if width == 2:
            flats, own = ([each.view(each.real.dtype) for each in tensors] for tensors in (flats, own))
        segments, sizes, cuts = self._layout(tuple(bounds), width, rank)
        buffer = flats[0].new_empty(sum(sizes))
        copy_each(buffer.tensor_split(cuts)[1::2], own)

        def unpack() -> Job:
            torch.split_with_sizes_copy(buffer, sizes, out=flats)
            then()
            yield from ()

        # All take as many steps, so the last to start is the last to end.
        *jobs, last = self._collective.all_gather(buffer, segments)
        return iter([*jobs, chain(last, unpack())])

    def broadcast(self, tensor: Tensor, source: int) -> Iterator[Job]:
        """Fills `tensor`, whatever its strides, from rank `source`."""
        flat = (dense := tensor.contiguous()).as_strided((tensor.numel(),), (1,))
        # NCCL's own broadcast enters each node once, and gloo's several times.
        if self._is_hierarchical and self._transport.sends_directly(flat):
            bounds = tuple(len(flat) * (edge > source) for edge in range(self._transport.size + 1))
            own = flat if source == self._transport.rank else flat[:0]
            return self.gather([Sharded(flat, bounds, own)], lambda: tensor.copy_(dense))

        def job() -> Job:
            yield self._transport.broadcast(flat.view(torch.uint8), source)
            tensor.copy_(dense)

        return iter([job()])
