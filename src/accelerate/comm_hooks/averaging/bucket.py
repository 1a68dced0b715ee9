"""
Describes a bucket of gradients, and where each parameter's gradient lies in the bucket.

DDP rebuilds its buckets during training. So state that outlasts a step must be keyed by `ParameterSpec`, never by
bucket.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..collectives.memory_order import memory_order
from ..collectives.segment import Segment


@dataclass(eq=False)
class ParameterSpec:
    """
    Describes one parameter whose gradient is averaged. Specs compare by identity, and serve as keys for per-parameter
    state.

    Args:
        index: The parameter's position among the model's averaged parameters. It is the same on every rank and in
            every run.
        order: The parameter's dimensions in the order in which they lie in memory, outermost first.
        exact: Whether the option `exclude` names the parameter, so that its gradient is sent uncompressed.
        sparse: Whether the gradient is a sparse tensor.
        bounds: Set if the gradient is reduce-scattered. Rank `r` then needs only the elements
            `bounds[r]:bounds[r + 1]` of the average, counted in memory order.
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
        """
        Returns the description of this parameter's gradient that a collective needs, given that the gradient starts at
        element `offset` of a bucket.

        The `Segment` holds the offset, the shape in memory order, the parameter's index, whether to send the gradient
        uncompressed, and each rank's slice if the gradient is reduce-scattered.
        """
        shape = tuple(self.parameter.shape[dimension] for dimension in self.order)
        return Segment(offset, shape, self.index, self.exact, self.bounds or ())


class Layout:
    """
    Says where each parameter's gradient lies in one of DDP's buckets. A layout is reused until DDP changes that
    bucket.

    Args:
        specs: The bucket's parameters, in the order in which their gradients follow each other.

    Attributes:
        slices: The range of the bucket that each parameter takes. Parameters without elements are left out.
        segments: The same ranges as `Segment`s, the form that collectives take.
        whole_segments: The segments that are all-reduced.
        sharded_segments: The segments that are reduce-scattered.
        plans: A cache for whatever the hook's algorithm computes from the layout. It is dropped along with the layout.
    """

    def __init__(self, specs: list[ParameterSpec]) -> None:
        self.specs = specs
        # A weak reference to the flat tensor that DDP last passed for this bucket.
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
        """
        Returns whether the dimensions of each parameter in this bucket still lie in memory in the order that
        `ParameterSpec.order` records.

        A call such as `.to(memory_format=...)` can change that order. This check runs for every bucket, so it computes
        the orders only if a stride has changed since the last successful check.
        """
        strides = list(map(Tensor.stride, self._parameters))
        if strides != self._strides and all(memory_order(spec.parameter) == spec.order for spec in self.slices):
            self._strides = strides
        return strides == self._strides


@dataclass
class Bucket:
    """
    One of DDP's buckets in one backward pass: the gradients of several parameters, concatenated in a flat tensor.

    Args:
        buffer: The flat tensor. It holds this rank's gradients, which the hook replaces with the average.
        layout: Says where each parameter's gradient lies in `buffer`.
        is_first, is_last: Whether this is the first bucket of the backward pass, and whether it is the last.
    """

    buffer: Tensor
    layout: Layout
    is_first: bool
    is_last: bool
