"""Exact all-gather and broadcast for tensors that do not share one flat buffer, such as weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...collectives.selection import runs_hierarchically
from ...runtime.executor import Job
from ...runtime.transport import Transport


class ExactGather:
    """Brings every rank what one rank holds, unchanged. With two levels, each node receives it only once."""

    def __init__(self, transport: Transport, within_node: str) -> None:
        self._transport = transport
        self._levels = transport.levels() if runs_hierarchically(transport.topology, within_node) else None

    def gather_shards(self, sharded: Sequence[tuple[Tensor, Sequence[int]]]) -> Job:
        """For each `(flat, bounds)`, fills `flat[bounds[r]:bounds[r + 1]]` from rank `r`. All must have one type."""
        shards = list(zip(*(flat.tensor_split(bounds[1:-1]) for flat, bounds in sharded)))
        return self._in_one_level(shards) if self._levels is None else self._in_two_levels(shards)

    def broadcast(self, tensor: Tensor, source: int) -> Job:
        """Fills `tensor`, whatever its strides, from rank `source`."""
        dense = tensor.contiguous()
        flat = dense.as_strided((dense.numel(),), (1,))
        # NCCL's own broadcast enters each node once, and gloo's several times.
        if self._levels is None or not self._transport.sends_directly(flat):
            yield self._transport.broadcast(flat.view(torch.uint8), source)
        else:
            bounds = [len(flat) * (edge > source) for edge in range(self._transport.size + 1)]
            yield from self.gather_shards([(flat, bounds)])
        tensor.copy_(dense)

    def _in_one_level(self, shards: list[tuple[Tensor, ...]]) -> Job:
        transport = self._transport
        sizes = [[len(shard) for shard in own] for own in shards]
        sent = shards[0][0].new_empty(max(map(sum, sizes)))
        torch.cat(shards[transport.rank], out=sent[: sum(sizes[transport.rank])])
        received = sent.new_empty(transport.size, len(sent))
        yield transport.all_gather(received.view(torch.uint8), sent.view(torch.uint8))
        # Each rank's padding goes to scratch memory, as does this rank's own part, so that one launch does it all.
        places: list[Tensor] = []
        for rank, own in enumerate(shards):
            places += [sent] if rank == transport.rank else [*own, sent[sum(sizes[rank]) :]]
        torch.split_with_sizes_copy(received.view(-1), [len(place) for place in places], out=places)

    def _in_two_levels(self, shards: list[tuple[Tensor, ...]]) -> Job:
        assert self._levels is not None
        (within, between), rails = self._levels, self._transport.topology.rails
        places = [shard for rail in rails for rank in rail for shard in shards[rank]]
        lengths = [len(place) for place in places]
        sizes = [[sum(shard.nbytes for shard in shards[rank]) for rank in rail] for rail in rails]
        rail_sizes = [sum(own) for own in sizes]
        received = places[0].new_empty(sum(lengths))
        own_rail = received.view(torch.uint8).split(rail_sizes)[within.rank]
        sent = torch.cat(shards[self._transport.rank]).view(torch.uint8)
        yield between.all_gather_uneven(own_rail, sent, sizes[within.rank])
        yield within.all_gather_uneven(received.view(torch.uint8), own_rail, rail_sizes)
        torch.split_with_sizes_copy(received, lengths, out=places)
