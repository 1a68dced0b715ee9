"""Where each parameter's gradient lies in a bucket. Everything that lasts is keyed by parameter, never by bucket."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..collectives.memory_order import memory_order
from ..collectives.segment import Segment


@dataclass(eq=False)
class ParameterSpec:
    """
    What an averager needs to know of a parameter whose gradient is averaged.

    Args:
        index: Its place in the model, which is the same on every rank and in every run.
        order: Its dimensions in memory, from outermost to innermost.
        exact: Whether `exclude` names it.
        bounds: If set, rank `r` needs only elements `bounds[r]:bounds[r + 1]` of the average, in memory order.
    """

    index: int
    parameter: Tensor
    order: tuple[int, ...]
    exact: bool = False
    sparse: bool = False
    bounds: tuple[int, ...] | None = None

    @property
    def size(self) -> int:
        return self.parameter.numel()

    def segment(self, offset: int) -> Segment:
        shape = tuple(self.parameter.shape[dimension] for dimension in self.order)
        return Segment(offset, shape, self.index, self.exact, self.bounds or ())


class Layout:
    """Where a bucket's parameters lie. An averager keeps what it derives from that in `plans`, which goes with it."""

    def __init__(self, specs: list[ParameterSpec]) -> None:
        self.specs = specs
        # A weak reference to the bucket's tensor, as DDP last passed it.
        self.last_buffer: Callable[[], Tensor | None] = lambda: None
        self.is_complex = specs[0].parameter.is_complex()
        self._parameters = [spec.parameter for spec in specs if spec.size and spec.parameter.dim() > 1]
        self._strides: list[tuple[int, ...]] = []
        self.plans: dict[object, list] = {}
        self.slices: dict[ParameterSpec, slice] = {}
        start = 0
        for spec in specs:
            if spec.size:
                self.slices[spec] = slice(start, start + spec.size)
            start += spec.size
        self.segments = tuple(spec.segment(where.start) for spec, where in self.slices.items())
        self.whole_segments = tuple(segment for segment in self.segments if not segment.bounds)
        self.sharded_segments = tuple(segment for segment in self.segments if segment.bounds)

    def is_current(self) -> bool:
        """Whether each parameter still lies in memory in the order of its spec."""
        strides = list(map(Tensor.stride, self._parameters))
        if strides != self._strides and all(memory_order(spec.parameter) == spec.order for spec in self.slices):
            self._strides = strides
        return strides == self._strides


@dataclass
class Bucket:
    """
    The gradients of several parameters, side by side.

    Args:
        buffer: This rank's gradients, to be replaced by the average.
        is_first, is_last: Its place among the buckets of this backward pass.
    """

    buffer: Tensor
    layout: Layout
    is_first: bool
    is_last: bool
