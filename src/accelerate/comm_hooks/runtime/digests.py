"""Finds the tensors that differ between ranks, without sending them."""

from collections.abc import Sequence
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from .transport import Peers


# The 64-bit words that are hashed at once. On a CPU they should stay in its cache.
_CPU_WORDS, _DEVICE_WORDS = 2**15, 2**22
# Odd, so that multiplying by either loses no bit.
_PLACE_FACTOR, _WORD_FACTOR = 0x61C8864680B583EB, 0x2545F4914F6CDD1D
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def has_digest(tensor: Tensor) -> bool:
    """Whether its values are just the bytes in its memory."""
    return type(tensor.detach()) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized


def digests(tensors: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """
    A 64-bit hash of each tensor's values in their order, computed where it lies. `None` gives zero.

    Each word is offset by its place and then mixed, so that the sum changes with any bit and with a permutation.
    """

    @cache
    def offsets(device: torch.device) -> Tensor:
        count = _CPU_WORDS if device.type == "cpu" else _DEVICE_WORDS
        return torch.arange(1, count + 1, device=device).mul_(_PLACE_FACTOR)

    def of_chunk(chunk: Tensor) -> Tensor:
        if len(chunk) % 8 or chunk.storage_offset() % 8:
            chunk = torch.cat([chunk, chunk.new_zeros(-len(chunk) % 8)])
        words = chunk.view(torch.int64)
        mixed = torch.add(offsets(words.device)[: len(words)], words, alpha=_WORD_FACTOR)
        # A product spreads a change only upward, and a shift downward. After one round, high bits could cancel out.
        mixed.bitwise_xor_(mixed >> 31).mul_(_WORD_FACTOR)
        return mixed.bitwise_xor_(mixed >> 29).sum()

    def of_tensor(tensor: Tensor) -> Tensor:
        flat = tensor.detach().resolve_conj().contiguous().as_strided((tensor.numel(),), (1,))
        first, *more = map(of_chunk, flat.view(torch.uint8).split(offsets(flat.device).nbytes))
        return of_tensor(torch.stack([first, *more])) if more else first

    nothing = torch.zeros((), dtype=torch.int64, device=device)
    found = [nothing if each is None or not each.numel() else of_tensor(each).to(device) for each in tensors]
    return torch.stack(found) if found else nothing.new_empty(0)


def checksum(tensor: Tensor) -> Tensor:
    """The sum of the values' bits, which is the same on any hardware. It is never zero, which stands for no tensor."""
    integer = _INTEGERS[tensor.element_size()]
    return tensor.view(integer).sum(dtype=integer).long() * 2 + 1


def differ(integers: Tensor, peers: Peers) -> Tensor:
    """Whether each of `integers` has another value on any rank. All ranks must call it, with equally many."""
    extremes = torch.stack([integers, ~integers])
    peers.all_reduce(extremes, dist.ReduceOp.MAX).wait()
    return extremes[0] != ~extremes[1]
