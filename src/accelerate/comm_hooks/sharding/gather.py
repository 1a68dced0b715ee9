"""Brings every rank's weights up to date after the owners have stepped."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..executor import Job
from ..link import Link
from .ownership import Shard


_CHUNK_BYTES = {"cpu": 2**22}
_DEVICE_CHUNK_BYTES = 2**26


def in_chunks(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of one type and device, small enough that one is on the wire while the next is stepped."""
    chunk: list[Tensor] = []
    size = 0
    for parameter in parameters:
        full = size >= _CHUNK_BYTES.get(parameter.device.type, _DEVICE_CHUNK_BYTES)
        if chunk and (full or (parameter.dtype, parameter.device) != (chunk[0].dtype, chunk[0].device)):
            yield chunk
            chunk, size = [], 0
        chunk.append(parameter)
        size += parameter.nbytes
    if chunk:
        yield chunk


def gather_slices(link: Link, shards: Mapping[Tensor, Shard]) -> Job:
    flats = [(parameter.detach().permute(shard.order).view(-1), shard.bounds) for parameter, shard in shards.items()]
    slices = [[flat[bounds[rank] : bounds[rank + 1]] for flat, bounds in flats] for rank in range(link.size)]
    sizes = [[len(piece) for piece in pieces] for pieces in slices]
    sent = flats[0][0].new_empty(max(map(sum, sizes)))
    torch.cat(slices[link.rank], out=sent[: sum(sizes[link.rank])])
    received = sent.new_empty(link.size, len(sent))
    yield link.all_gather(received.view(torch.uint8), sent.view(torch.uint8))
    for rank in set(range(link.size)) - {link.rank}:
        for piece, values in zip(slices[rank], received[rank, : sum(sizes[rank])].split(sizes[rank])):
            piece.copy_(values)


def broadcast_whole(link: Link, parameter: Tensor, owner: int) -> Job:
    weights = parameter.detach().contiguous()
    yield link.broadcast(weights.as_strided((weights.numel(),), (1,)).view(torch.uint8), owner)
    parameter.detach().copy_(weights)
