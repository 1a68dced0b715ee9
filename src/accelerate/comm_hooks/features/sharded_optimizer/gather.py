"""Gathers tensors that do not share one flat buffer, such as weights: exact, or as a step's updates in few bits."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ...codecs.base import Codec
from ...codecs.cast import EXACT
from ...collectives.segment import Segment
from ...collectives.selection import for_shards, make_collective, runs_hierarchically
from ...runtime.batched import add_each, copy_each, write_change
from ...runtime.executor import Job, as_one_job
from ...runtime.transport import Transport


class Sharded(NamedTuple):
    """A vector that `segment` describes, wherever that lies. `own` is this rank's shard of it."""

    flat: Tensor
    segment: Segment
    own: Tensor

    @classmethod
    def of(cls, flat: Tensor, shape: Sequence[int], key: int, bounds: Sequence[int], rank: int) -> "Sharded":
        if flat.is_complex():
            flat, shape, bounds = flat.view(flat.real.dtype), (*shape, 2), [2 * edge for edge in bounds]
        return cls(flat, Segment(0, tuple(shape), key, bounds=tuple(bounds)), flat[bounds[rank] : bounds[rank + 1]])


def bounds_of_one(size: int, owner: int, ranks: int) -> tuple[int, ...]:
    """The bounds of a tensor that `owner` holds whole."""
    return tuple(size * (edge > owner) for edge in range(ranks + 1))


def _layout(alone: tuple[Segment, ...], rank: int) -> tuple[tuple[Segment, ...], list[int], list[int]]:
    """The segments side by side, their sizes, and the edges of `rank`'s shards."""
    sizes = [segment.size for segment in alone]
    segments = tuple(each._replace(offset=offset) for each, offset in zip(alone, accumulate(sizes, initial=0)))
    return segments, sizes, [each.offset + edge for each in segments for edge in each.bounds[rank : rank + 2]]


class Gather:
    """Makes the jobs that give every rank the values that one rank holds. All ranks must construct it together."""

    def __init__(self, transport: Transport, within_node: str, codec: Codec = EXACT) -> None:
        self._transport = transport
        codec.load_kernels(transport.device)
        self._collective = make_collective(transport, codec, within_node=for_shards(within_node))
        self._collective.connect()
        self._layout = cache(_layout)
        self._is_hierarchical = runs_hierarchically(transport.topology, within_node)

    def values(self, sharded: Sequence[Sharded]) -> Job:
        """Fills in the other ranks' shards of each vector. All must have one type."""
        flats, alone, own = zip(*sharded)
        segments, sizes, cuts = self._layout(alone, self._transport.rank)
        buffer = flats[0].new_empty(sum(sizes))
        copy_each(buffer.tensor_split(cuts)[1::2], own)
        yield from as_one_job(self._collective.all_gather(buffer, segments))
        torch.split_with_sizes_copy(buffer, sizes, out=list(flats))

    def updates(self, sharded: Sequence[Sharded], old: Tensor) -> Job:
        """
        Sends how each shard has changed since `old`, which holds this rank's end to end. This follows SDP4Bit (Jia et
        al., 2024, https://arxiv.org/abs/2410.15526).

        Every rank, the owner too, adds the decoded update to the old values. So ranks stay identical, the error is
        unbiased and as small as the update, and nothing is kept between steps.
        """
        flats, alone, own = zip(*sharded)
        segments, sizes, cuts = self._layout(alone, self._transport.rank)
        wide, own_sizes = torch.promote_types(old.dtype, torch.float32), [len(shard) for shard in own]
        buffer = old.new_empty(sum(sizes), dtype=wide)
        change = write_change(torch.empty_like(old, dtype=wide), torch.cat(own), old)
        copy_each(buffer.tensor_split(cuts)[1::2], change.split(own_sizes))
        copy_each(own, old.split(own_sizes))
        del change, old
        yield from as_one_job(self._collective.all_gather(buffer, segments))
        add_each(flats, buffer.split(sizes))

    def broadcast(self, tensor: Tensor, source: int) -> Job:
        """Fills `tensor`, whatever its strides, from rank `source`."""
        flat, transport = (dense := tensor.contiguous()).as_strided((tensor.numel(),), (1,)), self._transport
        # NCCL's own broadcast enters each node once, and gloo's several times.
        if self._is_hierarchical and transport.sends_directly(flat):
            bounds = bounds_of_one(len(flat), source, transport.size)
            yield from self.values([Sharded.of(flat, flat.shape, 0, bounds, transport.rank)])
        else:
            yield transport.broadcast(flat.view(torch.uint8), source)
        tensor.copy_(dense)
