"""Lends out the memory that collectives send from and receive into."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from .clock import current_stream, is_capturing


# NCCL copies 16 bytes at once if both ends start on a multiple of this, and otherwise a value at a time.
ALIGNMENT = 16


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class View(NamedTuple):
    """
    Describes one view of a buffer.

    Args:
        start: The view's first byte.
        size: The view's length in bytes.
        rows: If not 0, the view is a matrix with this many rows. Otherwise it is a vector.
    """

    start: int
    size: int
    rows: int = 0
    dtype: torch.dtype = torch.uint8

    def of(self, memory: Tensor) -> Tensor:
        vector = memory[self.start : self.start + self.size]
        vector = vector if self.dtype == torch.uint8 else vector.view(self.dtype)
        return vector.view(self.rows, vector.numel() // self.rows) if self.rows else vector


class Request:
    """
    The views that one exchange needs of a buffer. The exchange makes its request once, and borrows with it each step.

    Args:
        role: Requests of one role share buffers. Separate roles keep a small request from holding a large buffer.
    """

    def __init__(self, role: str, *views: View) -> None:
        self.role, self.views, self.size = role, views, max(view.start + view.size for view in views)

    def of(self, memory: Tensor) -> tuple[Tensor, ...]:
        return tuple(view.of(memory) for view in self.views)


class _Buffer:
    def __init__(self, memory: Tensor) -> None:
        self.size = memory.numel()
        # Making a view takes the host as long as a launch does, and every step asks for the same views.
        self.views_for = lru_cache(256)(lambda request: request.of(memory))


def _keep() -> None:
    """Stands for giving back memory that is simply freed."""


class Buffers:
    """
    Reuses a GPU's buffers from step to step.

    torch's allocator would not do. A backend may call `recordStream` on a tensor, and the allocator then does not
    reuse the tensor's memory until the GPU has caught up. A host that ran ahead would take new memory for every job.

    A buffer is reused only on the stream that first used it, so the stream orders all uses of the buffer.
    """

    def __init__(self) -> None:
        self._free: defaultdict[tuple, list[_Buffer]] = defaultdict(list)

    def borrow(self, request: Request, like: Tensor) -> tuple[tuple[Tensor, ...], Callable[[], None]]:
        """
        Returns the requested views of a buffer on the device of `like`, and a function that gives the buffer back.

        Call that function only after waiting for every collective that uses the views.
        """
        # A CUDA graph's memory must come from the graph's own pool.
        if like.is_cpu or is_capturing(device := like.device):
            return request.of(like.new_empty(request.size, dtype=torch.uint8)), _keep
        free = self._free[request.role, device, current_stream(device)]
        if not free or (buffer := free.pop()).size < request.size:
            buffer = _Buffer(like.new_empty(request.size, dtype=torch.uint8))
        return buffer.views_for(request), partial(free.append, buffer)

    def clear(self) -> None:
        """Frees the buffers that are not lent out."""
        self._free.clear()
