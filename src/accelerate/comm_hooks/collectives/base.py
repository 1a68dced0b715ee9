"""The interface of a collective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from torch import Tensor

from ..runtime.executor import Job
from .segment import Segment


# Called with "encode" or "decode", it gives a context to do that in.
Timer = Callable[[str], AbstractContextManager]


class Collective(ABC):
    """
    Averages or gathers the segments of a flat tensor in place, over one process group.

    Each method yields jobs, and does nothing until they are run. Every rank must pass the same segments, and run the
    jobs in the same order.

    Example:

    ```python
    >>> collective = make_collective(Transport(dist.group.WORLD), Int4Codec())
    >>> flat = torch.randn(256 * 512 + 256)
    >>> run_overlapped(collective.all_reduce(flat, (Segment(0, (256, 512)), Segment(256 * 512, (256,), key=1))))
    ```
    """

    def connect(self) -> None:
        """Sets up now what the backend would at the first exchange. All ranks must call it, or none."""
        return

    @abstractmethod
    def all_reduce(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        """Replaces the segments with their average, which has the same bits on every rank."""

    @abstractmethod
    def reduce_scatter(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        """Replaces this rank's shard of each segment with its average. The other shards may then hold anything."""

    @abstractmethod
    def all_gather(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        """Replaces every shard with what its owner sent. The owner's copy is rounded too, so that all ranks agree."""
