"""Lends out the memory that collectives send from and receive into."""

from collections import defaultdict
from functools import lru_cache

import torch
from torch import Tensor

from .clock import current_stream, is_capturing


# NCCL copies 16 bytes at once if both ends start on a multiple of this, and otherwise a value at a time.
ALIGNMENT = 16


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class _Buffer:
    def __init__(self, memory: Tensor) -> None:
        self.size, self.address = memory.numel(), memory.data_ptr()
        # Every step asks for the same sizes.
        self.start = lru_cache(256)(lambda size: memory[:size])


class Buffers:
    """
    Reuses a device's buffers. A backend may call `recordStream` on them, and torch's allocator then hands out no freed
    one until the device has caught up: a host that ran ahead would take new memory for every job.

    A buffer is reused only on its own stream, which orders its uses, and in its role, which keeps small ones small.
    """

    def __init__(self) -> None:
        self._free: defaultdict[tuple, list[_Buffer]] = defaultdict(list)
        self._lent: dict[int, tuple[list[_Buffer], _Buffer]] = {}

    def take(self, role: str, size: int, like: Tensor) -> Tensor:
        """Returns `size` bytes on the device of `like`."""
        # A graph's memory must come from its own pool.
        if like.is_cpu or not size or is_capturing(device := like.device):
            return like.new_empty(size, dtype=torch.uint8)
        free = self._free[role, device, current_stream(device)]
        if not free or (buffer := free.pop()).size < size:
            buffer = _Buffer(like.new_empty(size, dtype=torch.uint8))
        self._lent[buffer.address] = free, buffer
        return buffer.start(size)

    def give_back(self, *tensors: Tensor) -> None:
        """Takes back what `take` gave, or a view that starts there. Its collective must have been waited for."""
        for tensor in tensors:
            if lent := self._lent.pop(tensor.data_ptr(), None):
                lent[0].append(lent[1])
