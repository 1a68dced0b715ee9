"""Where each parameter's gradient lies in a bucket. Everything that lasts is keyed by parameter, never by bucket."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .collectives.segment import Segment


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from outermost to innermost, as DDP lays out this parameter's gradient."""
    identity = tuple(range(tensor.dim()))
    if tensor.is_contiguous():
        return identity
    order = tuple(sorted(identity, key=lambda dimension: -tensor.stride(dimension)))
    return order if tensor.permute(order).is_contiguous() else identity


def flatten(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    return tensor.permute(order).reshape(-1)


def unflatten(flat: Tensor, shape: torch.Size, order: tuple[int, ...]) -> Tensor:
    inverse = [order.index(dimension) for dimension in range(len(order))]
    return flat.view([shape[dimension] for dimension in order]).permute(inverse)


@dataclass(eq=False)
class Slot:
    """
    A parameter that DDP averages.

    Args:
        index: Its place in the model, which is the same on every rank and in every run.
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


_AVERAGED: WeakKeyDictionary[Any, dict[Tensor, bool]] = WeakKeyDictionary()


def averaged_parameters(model: Any) -> dict[Tensor, bool]:
    """As of the first call, since DDP keeps a parameter that is frozen later. The value says whether it is sparse."""
    if model not in _AVERAGED:
        _AVERAGED[model] = {
            parameter: isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)) and module.sparse
            for prefix, module in model.module.named_modules()
            for name, parameter in module.named_parameters(recurse=False)
            # DDP joins names in this way even at the top level, and so averages an ignored parameter there.
            if parameter.requires_grad and f"{prefix}.{name}" not in model.parameters_to_ignore
        }
    return _AVERAGED[model]


def _matches(name: str, pattern: str) -> bool:
    """A pattern may match any run of whole components, so `wte` matches `transformer.wte.weight`."""
    return any(fnmatchcase(f".{name}.", f"*.{form}.*") for form in (pattern, pattern.removeprefix("module.")))


def make_slots(model: Any, exclude: Collection[str]) -> tuple[dict[Tensor, Slot], list[str]]:
    """The model's slots, and the patterns that match none of them."""
    slots, unmatched = {}, set(exclude)
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.module.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name.replace("_orig_mod.", ""))
    for index, (parameter, sparse) in enumerate(averaged_parameters(model).items()):
        matched = {pattern for pattern in exclude if any(_matches(name, pattern) for name in names[parameter])}
        unmatched -= matched
        slots[parameter] = Slot(index, parameter, memory_order(parameter), bool(matched), sparse)
    return slots, sorted(unmatched)


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def of(self, buffer: Tensor) -> Tensor:
        return buffer[self.start : self.stop]


def join_spans(spans: Iterable[Span]) -> list[Span]:
    """Joins neighbours."""
    joined: list[Span] = []
    for span in spans:
        if joined and joined[-1].stop == span.start:
            joined[-1] = Span(joined[-1].start, span.stop)
        else:
            joined.append(span)
    return joined


class Layout:
    """The slots of one bucket. Reducers keep what they derive from it in `plans`, which goes when the layout does."""

    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots
        self.plans: dict[Any, Any] = {}
        self.spans: dict[Slot, Span] = {}
        start = 0
        for slot in slots:
            if slot.size:
                self.spans[slot] = Span(start, start + slot.size)
            start += slot.size
        self.segments = tuple(slot.segment(span.start) for slot, span in self.spans.items())
        self.whole_segments = tuple(segment for segment in self.segments if not segment.bounds)
        self.sharded_segments = tuple(segment for segment in self.segments if segment.bounds)


@dataclass
class Bucket:
    """
    Args:
        buffer: This rank's gradients, to be replaced by the average.
        unused: Slots that this rank's backward did not reach. DDP ignores the result for one that no rank's did.
    """

    buffer: Tensor
    layout: Layout
    unused: Collection[Slot] = field(default_factory=tuple)
