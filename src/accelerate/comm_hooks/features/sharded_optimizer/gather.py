"""
All-gathers tensors that do not lie in one flat buffer, such as weights after a sharded step.

The values are sent either exactly, or as the step's update in 8 or 4 bits.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ...codecs.base import Codec
from ...codecs.cast import EXACT
from ...collectives.segment import Segment
from ...collectives.selection import make_collective, runs_hierarchically, within_node_for_shards
from ...runtime.batched import add_each, copy_each, write_change
from ...runtime.executor import Job, as_one_job
from ...runtime.transport import Transport


class ShardedVector(NamedTuple):
    """
    A flattened tensor, such as a parameter, of which each rank updates one shard (a slice) and all-gathers the rest.

    Args:
        flat: All values of the tensor.
        segment: Describes the tensor to a collective: its shape, and the bounds of its shards. Its offset is 0. A copy
            with the real offset is made when several tensors are packed into one buffer.
        own: The view of `flat` that is this rank's shard.
    """

    flat: Tensor
    segment: Segment
    own: Tensor

    @classmethod
    def of(cls, flat: Tensor, shape: Sequence[int], key: int, bounds: Sequence[int], rank: int) -> "ShardedVector":
        """
        Returns a description, for an all-gather, of the flattened tensor `flat`, of which rank `r` owns the values
        `bounds[r]:bounds[r + 1]`. Complex values are viewed as pairs of reals.

        Args:
            shape: The tensor's dimensions before it was flattened, outermost in memory first.
            key: A number that identifies the tensor on all ranks, and seeds its stochastic rounding if it is
                quantized.
            rank: This process's rank.
        """
        if flat.is_complex():
            flat, shape, bounds = flat.view(flat.real.dtype), (*shape, 2), [2 * edge for edge in bounds]
        return cls(flat, Segment(0, tuple(shape), key, bounds=tuple(bounds)), flat[bounds[rank] : bounds[rank + 1]])


def bounds_for_one_owner(size: int, owner: int, ranks: int) -> tuple[int, ...]:
    """
    Returns shard bounds that give all `size` values to rank `owner`, and an empty shard to every other rank.

    For example, 10 values on rank 1 of 3 ranks give `(0, 0, 10, 10)`.
    """
    return tuple(size if edge > owner else 0 for edge in range(ranks + 1))


def _layout(alone: tuple[Segment, ...], rank: int) -> tuple[tuple[Segment, ...], list[int], list[int]]:
    """
    Computes where tensors lie if they are packed end to end in one buffer. Each `Segment` in `alone` gives one
    tensor's shape and the bounds of the ranks' shards, with an offset of 0.

    Returns three things: the segments with their offsets in the buffer, the tensors' sizes, and a flat list with the
    start and end in the buffer of each of `rank`'s shards. Splitting the buffer at those indices gives pieces of which
    every second one is a shard of `rank`.
    """
    sizes = [segment.size for segment in alone]
    segments = tuple(each._replace(offset=offset) for each, offset in zip(alone, accumulate(sizes, initial=0)))
    return segments, sizes, [each.offset + edge for each in segments for edge in each.bounds[rank : rank + 2]]


class Gather:
    """
    Sends the shards of weights that each rank has updated to all other ranks. All ranks must construct it together.

    Each method returns a job: a generator that yields every collective that it starts, and is resumed when that
    collective has finished. Nothing is sent until the caller runs the job.

    Args:
        transport: Sends tensors between the ranks.
        within_node: The user's option of that name, which sets what the ranks of one machine send each other.
        codec: The format in which all-gathered values are sent. By default they are not compressed.
    """

    def __init__(self, transport: Transport, within_node: str, codec: Codec = EXACT) -> None:
        self._transport = transport
        codec.load_kernels(transport.device)
        self._collective = make_collective(transport, codec, within_node=within_node_for_shards(within_node))
        self._collective.connect()
        self._layout = cache(_layout)
        self._is_hierarchical = runs_hierarchically(transport.topology, within_node)

    def values(self, sharded: Sequence[ShardedVector]) -> Job:
        """
        Returns a job (a generator of collectives) that all-gathers the flat tensors in `sharded`, in place, so that
        each gets the other ranks' shards. Nothing is sent until the job is run. All tensors must have the same dtype.
        """
        flats, alone, own = zip(*sharded)
        segments, sizes, cuts = self._layout(alone, self._transport.rank)
        buffer = flats[0].new_empty(sum(sizes))
        copy_each(buffer.tensor_split(cuts)[1::2], own)
        yield from as_one_job(self._collective.all_gather(buffer, segments))
        torch.split_with_sizes_copy(buffer, sizes, out=list(flats))

    def updates(self, sharded: Sequence[ShardedVector], old: Tensor) -> Job:
        """
        Returns a job (a generator of collectives) that gives all ranks the same new weights after a sharded
        optimizer's step. The job sends the quantized change of each rank's shard, in place of the shard's new values.
        Nothing happens until the job is run.

        This follows SDP4Bit (Jia et al., 2024, https://arxiv.org/abs/2410.15526):

        1. The owner of a shard computes `change = new - old`, in at least float32.
        2. The owner puts the old values back into the shard.
        3. The ranks all-gather the quantized changes.
        4. Every rank, the owner too, adds the decoded changes to the old values.

        So the ranks stay identical. The rounding error is unbiased, and scales with the update and not with the
        weight. Nothing is kept between steps.

        Args:
            sharded: The flattened parameters, which the job updates in place. In each, only this rank's shard (its
                slice) has been stepped so far.
            old: This rank's shards as they were before the optimizer's step, concatenated.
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
        """
        Returns a job (a generator of collectives) that overwrites `tensor` on every rank with the values of rank
        `source`. Nothing is sent until the job is run. The tensor may have any strides.
        """
        dense, transport = tensor.contiguous(), self._transport
        flat = dense.as_strided((tensor.numel(),), (1,))
        # NCCL's broadcast sends the data to each node once, but gloo's does so several times. Our hierarchical
        # all-gather avoids that.
        if self._is_hierarchical and transport.sends_directly(flat):
            bounds = bounds_for_one_owner(len(flat), source, transport.size)
            yield from self.values([ShardedVector.of(flat, flat.shape, 0, bounds, transport.rank)])
        else:
            yield transport.broadcast(flat.view(torch.uint8), source)
        tensor.copy_(dense)
