"""Gathers tensors that do not share one flat buffer, such as weights, without rounding."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from ...codecs.cast import EXACT
from ...collectives.segment import Segment
from ...collectives.selection import make_collective, runs_hierarchically
from ...runtime.batched import copy_each
from ...runtime.executor import Job
from ...runtime.transport import Transport


class ExactGather:
    """Makes the jobs that give every rank the values that one rank holds."""

    def __init__(self, transport: Transport, within_node: str) -> None:
        self._transport = transport
        self._collective = make_collective(transport, EXACT, within_node=within_node)
        self._is_hierarchical = runs_hierarchically(transport.topology, within_node)

    def gather(self, sharded: Sequence[tuple[Tensor, Sequence[int]]], then: Callable[[], object]) -> Iterator[Job]:
        """For each `(flat, bounds)`, fills `flat[bounds[r]:bounds[r + 1]]` from rank `r`. All must have one type."""
        flats, segments, size, rank = [], [], 0, self._transport.rank
        for flat, bounds in sharded:
            width = 1 + flat.is_complex()
            flats.append(flat.view(flat.real.dtype) if flat.is_complex() else flat)
            segments.append(Segment(size, flats[-1].shape, bounds=tuple(width * edge for edge in bounds)))
            size += len(flats[-1])
        buffer = flats[0].new_empty(size)
        own = [flat[each.bounds[rank] : each.bounds[rank + 1]] for flat, each in zip(flats, segments)]
        copy_each([buffer[segment.kept_by(rank)] for segment in segments], own)

        def unpack() -> Job:
            torch.split_with_sizes_copy(buffer, [len(flat) for flat in flats], out=flats)
            then()
            yield from ()

        # All take as many steps, so the last to start is the last to end.
        *jobs, last = self._collective.all_gather(buffer, tuple(segments))
        return iter([*jobs, chain(last, unpack())])

    def broadcast(self, tensor: Tensor, source: int) -> Iterator[Job]:
        """Fills `tensor`, whatever its strides, from rank `source`."""
        flat = (dense := tensor.contiguous()).as_strided((tensor.numel(),), (1,))
        # NCCL's own broadcast enters each node once, and gloo's several times.
        if self._is_hierarchical and self._transport.sends_directly(flat):
            bounds = [len(flat) * (edge > source) for edge in range(self._transport.size + 1)]
            return self.gather([(flat, bounds)], lambda: tensor.copy_(dense))

        def job() -> Job:
            yield self._transport.broadcast(flat.view(torch.uint8), source)
            tensor.copy_(dense)

        return iter([job()])
