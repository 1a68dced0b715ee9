"""Lends out the temporary memory that collectives send from and receive into, and reuses that memory on a GPU."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from .clock import current_stream, is_capturing


# NCCL copies 16 bytes at a time if both the source and the destination start at a multiple of 16 bytes. Otherwise it
# copies one value at a time, which is slower.
ALIGNMENT = 16


def aligned(size: int) -> int:
    """Returns `size` rounded up to a multiple of `ALIGNMENT`."""
    return size + -size % ALIGNMENT


class View(NamedTuple):
    """
    Describes a range of a byte buffer, and the shape and type in which to view that range.

    Args:
        start: The index of the range's first byte.
        size: The range's length in bytes.
        rows: If this is not 0, the view is a matrix with this many rows. Otherwise the view is a vector.
    """

    start: int
    size: int
    rows: int = 0
    dtype: torch.dtype = torch.uint8

    def of(self, memory: Tensor) -> Tensor:
        """Returns the described view of `memory`, which is a vector of `uint8`."""
        vector = memory[self.start : self.start + self.size]
        vector = vector if self.dtype == torch.uint8 else vector.view(self.dtype)
        return vector.view(self.rows, vector.numel() // self.rows) if self.rows else vector


class Request:
    """
    Describes the temporary byte buffer that one collective needs, as a list of views of that buffer. `Buffers.borrow`
    takes this description and returns the views as tensors.

    Make a request once and reuse it in each training step, because the views are cached for each request object.

    Args:
        role: Names a pool of buffers. Only requests with the same role share buffers, which keeps a small request from
            occupying a large buffer.

    Attributes:
        size: The number of bytes that the buffer must have to hold all views.
    """

    def __init__(self, role: str, *views: View) -> None:
        self.role, self.views, self.size = role, views, max(view.start + view.size for view in views)

    def of(self, memory: Tensor) -> tuple[Tensor, ...]:
        """
        Returns one tensor for each byte range in `self.views`, in order. Each is a view of `memory`, which must be a
        `uint8` vector of at least `self.size` bytes.
        """
        return tuple(view.of(memory) for view in self.views)


class _Buffer:
    """
    One block of GPU memory in a pool of buffers for collectives. `views_for(request)` returns the views of the block
    that a `Request` describes, and caches them.
    """

    def __init__(self, memory: Tensor) -> None:
        self.size = memory.numel()
        # Making a view takes the host as long as a launch does, and every step asks for the same views.
        self.views_for = lru_cache(256)(lambda request: request.of(memory))


def _keep() -> None:
    """
    Does nothing. `Buffers.borrow` returns a function that puts a borrowed buffer back into its pool. For memory that
    is not pooled, and that torch frees as usual, it returns this function.
    """


class Buffers:
    """
    A pool of GPU buffers that collectives send from and receive into. The buffers are reused from step to step.

    torch's caching allocator is not enough. A backend may call `recordStream` on a tensor, and the allocator then does
    not reuse the tensor's memory until the GPU has caught up. A host that runs ahead of the GPU would allocate new
    memory for every message.

    A buffer is reused only on the stream that first used it, so the stream's order keeps two uses from overlapping.
    """

    def __init__(self) -> None:
        self._free: defaultdict[tuple, list[_Buffer]] = defaultdict(list)

    def borrow(self, request: Request, like: Tensor) -> tuple[tuple[Tensor, ...], Callable[[], None]]:
        """
        Lends a temporary buffer on the device of the tensor `like`. Returns the views of that buffer that `request`
        describes, and a function that puts the buffer back into the pool.

        The memory is not initialized. Call the function only after waiting for every collective that uses the views.
        On a CPU, and while a CUDA graph is captured, each call allocates new memory.
        """
        # A CUDA graph's memory must come from the graph's own pool.
        if like.is_cpu or is_capturing(device := like.device):
            return request.of(like.new_empty(request.size, dtype=torch.uint8)), _keep
        free = self._free[request.role, device, current_stream(device)]
        if not free or (buffer := free.pop()).size < request.size:
            buffer = _Buffer(like.new_empty(request.size, dtype=torch.uint8))
        return buffer.views_for(request), partial(free.append, buffer)

    def clear(self) -> None:
        """Frees the pool's GPU buffers, except those that are borrowed at the moment."""
        self._free.clear()
