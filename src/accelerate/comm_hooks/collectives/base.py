"""Defines `Collective`, the interface of an all-reduce, reduce-scatter and all-gather of encoded values."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from torch import Tensor

from ..runtime.executor import Job
from .segment import Segment


# Called with "encode" or "decode". Returns a context manager that measures the time of that work.
Timer = Callable[[str], AbstractContextManager]


class Collective(ABC):
    """
    Averages or gathers the tensors that lie in a flat tensor, in place, over one process group.

    Each method takes the flat tensor and its *segments*, which give the offset and shape of each tensor in it. A
    method does not communicate itself. It returns *jobs*, which are generators that yield each transfer that they
    start. Run the jobs with `run_overlapped` or an `Executor`.

    Every rank must pass the same segments, and must run the jobs in the same order.

    Example:

    ```python
    >>> collective = make_collective(Transport(dist.group.WORLD), Int4Codec())
    >>> flat = torch.randn(256 * 512 + 256)
    >>> run_overlapped(collective.all_reduce(flat, (Segment(0, (256, 512)), Segment(256 * 512, (256,), key=1))))
    ```
    """

    def connect(self) -> None:
        """
        Makes the backend open its connections now, and not during the first backward pass, when GPU memory is scarce.
        A collective that works faster with a process group of its own also opens that group here.

        Calling this method is optional, but if one rank calls it, every rank must. The default does nothing.
        """
        return

    @abstractmethod
    def all_reduce(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        """
        Returns the jobs (generators of collectives) that replace each segment (tensor) of `flat` with its average over
        the ranks.

        The result is bit-identical on every rank.
        """

    @abstractmethod
    def reduce_scatter(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        """
        Returns the jobs (generators of collectives) that replace this rank's slice of each segment (tensor) of `flat`
        with that slice's average over the ranks.

        Each segment's `bounds` say which slice belongs to which rank. The other ranks' slices may hold anything
        afterwards.
        """

    @abstractmethod
    def all_gather(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        """
        Returns the jobs (generators of collectives) that fill each rank's slice of each segment (tensor) of `flat`
        with the values from that rank.

        Each segment's `bounds` say which slice belongs to which rank. A rank's own slice is replaced too, by the
        values that result from encoding and decoding it, so that all ranks end with identical values.
        """
