"""Exact all-gather and broadcast for tensors that do not share one flat buffer, such as weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.executor import Job
from ..runtime.transport import Transport


def gather_shards(transport: Transport, sharded: Sequence[tuple[Tensor, Sequence[int]]]) -> Job:
    """For each `(flat, bounds)`, fills `flat[bounds[r]:bounds[r + 1]]` from rank `r`. All must have one type."""
    ranks = range(transport.size)
    shards = [[flat[bounds[rank] : bounds[rank + 1]] for flat, bounds in sharded] for rank in ranks]
    sizes = [[len(shard) for shard in own] for own in shards]
    sent = sharded[0][0].new_empty(max(map(sum, sizes)))
    torch.cat(shards[transport.rank], out=sent[: sum(sizes[transport.rank])])
    received = sent.new_empty(transport.size, len(sent))
    yield transport.all_gather(received.view(torch.uint8), sent.view(torch.uint8))
    for rank in set(ranks) - {transport.rank}:
        for shard, values in zip(shards[rank], received[rank, : sum(sizes[rank])].split(sizes[rank])):
            shard.copy_(values)


def broadcast(transport: Transport, tensor: Tensor, source: int) -> Job:
    """Fills `tensor`, whatever its strides, from rank `source`."""
    dense = tensor.contiguous()
    yield transport.broadcast(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8), source)
    tensor.copy_(dense)
