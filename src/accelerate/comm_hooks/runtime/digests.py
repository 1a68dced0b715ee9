"""Finds the tensors that differ between ranks, by comparing hashes in place of the tensors themselves."""

from collections.abc import Sequence
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from .transport import Peers


# How many 64-bit words are hashed at once, on a CPU and on other devices. On a CPU they should fit in the cache.
_CPU_WORDS, _DEVICE_WORDS = 2**15, 2**22
# Both factors are odd, so that multiplying by either modulo 2**64 loses no information.
_PLACE_FACTOR, _WORD_FACTOR = 0x61C8864680B583EB, 0x2545F4914F6CDD1D
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def has_digest(tensor: Tensor) -> bool:
    """
    Returns whether `digests` can hash `tensor`: whether it is a plain dense tensor, and not a subclass, sparse or
    quantized.
    """
    return type(tensor.detach()) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized


def digests(tensors: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """
    Returns an `int64` vector on `device` with a 64-bit hash of each tensor's values. `None` and empty tensors give 0.

    Each hash is computed on the tensor's own device, and does not depend on the tensor's strides. The tensor's bytes
    are read as 64-bit words. Each word is combined with its position and scrambled, and the results are summed. So
    changing a bit or permuting the values changes the hash. The hash is not cryptographic.
    """

    @cache
    def offsets(device: torch.device) -> Tensor:
        """
        Returns an `int64` vector on `device` with a different constant for each position in a chunk of 64-bit words.
        The hash adds these constants to the words, so that it depends on their order.
        """
        count = _CPU_WORDS if device.type == "cpu" else _DEVICE_WORDS
        return torch.arange(1, count + 1, device=device).mul_(_PLACE_FACTOR)

    def of_chunk(chunk: Tensor) -> Tensor:
        """
        Returns the 64-bit hash of the `uint8` vector `chunk`, which is padded with zeros to a multiple of 8 bytes.
        """
        if len(chunk) % 8 or chunk.storage_offset() % 8:
            chunk = torch.cat([chunk, chunk.new_zeros(-len(chunk) % 8)])
        words = chunk.view(torch.int64)
        mixed = torch.add(offsets(words.device)[: len(words)], words, alpha=_WORD_FACTOR)
        # A multiplication spreads a changed bit only to higher bits, and a shift only to lower bits. Two shifts are
        # needed, because after one round, changes in the high bits of several words could cancel out.
        mixed.bitwise_xor_(mixed >> 31).mul_(_WORD_FACTOR)
        return mixed.bitwise_xor_(mixed >> 29).sum()

    def of_tensor(tensor: Tensor) -> Tensor:
        """
        Returns the 64-bit hash of a non-empty tensor. Its bytes are hashed in chunks of a fixed size. If there are
        several chunks, the result is the hash of their hashes.
        """
        flat = tensor.detach().resolve_conj().contiguous().as_strided((tensor.numel(),), (1,))
        first, *more = map(of_chunk, flat.view(torch.uint8).split(offsets(flat.device).nbytes))
        return of_tensor(torch.stack([first, *more])) if more else first

    nothing = torch.zeros((), dtype=torch.int64, device=device)
    found = [nothing if each is None or not each.numel() else of_tensor(each).to(device) for each in tensors]
    return torch.stack(found) if found else nothing.new_empty(0)


def checksum(tensor: Tensor) -> Tensor:
    """
    Returns a cheap `int64` checksum of `tensor`, from the sum of its values' bit patterns taken as integers.

    Integer sums do not round, so the checksum is the same on any hardware. It is always odd, so that callers can use 0
    to mean "no tensor". Unlike `digests`, it does not notice a permutation of the values.
    """
    integer = _INTEGERS[tensor.element_size()]
    return tensor.view(integer).sum(dtype=integer).long() * 2 + 1


def differs_between_ranks(integers: Tensor, peers: Peers) -> Tensor:
    """
    Returns a boolean tensor that says, for each element of `integers`, whether the ranks have different values for it.

    All ranks must call this function with equally many integers. It waits for one all-reduce, which `peers` runs over
    the ranks to compare.
    """
    # The maximum of `~x` is the complement of the minimum of `x`, so one all-reduce finds both extremes.
    extremes = torch.stack([integers, ~integers])
    peers.all_reduce(extremes, dist.ReduceOp.MAX).wait()
    return extremes[0] != ~extremes[1]
