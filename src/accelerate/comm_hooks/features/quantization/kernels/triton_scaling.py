"""
Holds Triton's kernels for `FusedScaler`, which scale all float32 gradients of a bucket into float16's range and back.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....codecs.transfer import to_device
from ....collectives.scaler import PEAK_EXPONENT
from ....collectives.segment import Segment
from .triton_values import WINDOW


# The most values that one program takes. A bucket of 25 MiB then has 400 programs, which is enough for any GPU.
_SPAN = 4 * WINDOW.value
_PEAK_EXPONENT = tl.constexpr(PEAK_EXPONENT)
# A table's columns: a span's first index in the flat tensor, its first index in the message, its length, and the
# number of its segment.
_COLUMNS = tl.constexpr(4)


@triton.jit(do_not_specialize=["flat", "table", "peaks"])
def peaks_kernel(flat, table, peaks) -> None:  # type: ignore[no-untyped-def]
    """
    Finds the largest finite magnitude of each gradient in the float32 tensor `flat`, and writes it to `peaks`.

    Each Triton program (thread block) takes one *span*, a run of consecutive values of one gradient. A row of `table`
    describes the span as `(first index in the flat tensor, first index in the message, length, number of the
    gradient)`. The program raises the gradient's entry of `peaks` atomically, so `peaks` must start as zeros.

    Floats that are not negative have the same order as their bits, so the kernel compares integers.
    """
    row = table + tl.program_id(0) * _COLUMNS
    values, length = flat.to(tl.pointer_type(tl.int32)) + tl.load(row), tl.load(row + 2).to(tl.int32)
    largest, first = tl.zeros((WINDOW,), tl.int32), 0
    while first < length:
        places = first + tl.arange(0, WINDOW)
        bits = tl.load(values + places, places < length, other=0) & 0x7FFFFFFF
        # `Scaler` gives a tensor with inf or NaN a peak of 0 instead. Either way that value reaches every rank.
        largest = tl.maximum(largest, tl.where(bits < 0x7F800000, bits, 0))
        first += WINDOW
    tl.atomic_max(peaks.to(tl.pointer_type(tl.int32)) + tl.load(row + 3), tl.max(largest, 0), sem="relaxed")


@triton.jit(do_not_specialize=["source", "target", "table", "peaks"])
def scale_kernel(  # type: ignore[no-untyped-def]
    source, target, table, peaks, factor, UNSCALES: tl.constexpr, IS_PACKED: tl.constexpr
) -> None:
    """
    Copies gradients from `source` to `target`, each multiplied by its scale, or with `UNSCALES` divided by it.

    A gradient's scale is the power of two that brings its largest magnitude, given in `peaks`, into float16's range.
    Each Triton program (thread block) takes one *span*, a run of consecutive values of one gradient. A row of `table`
    describes the span as `(first index in the flat tensor, first index in the message, length, number of the
    gradient)`.

    Without `IS_PACKED`, both `source` and `target` are the flat tensor. With `IS_PACKED`, the scaled values are in a
    float16 message, in which the gradients lie end to end. The message is `target`, or with `UNSCALES` it is `source`.
    Values that go into the message are rounded to float16 and then multiplied by `factor`, so that the sum of the
    ranks' messages can be their mean.
    """
    row = table + tl.program_id(0) * _COLUMNS
    source += tl.load(row + (1 if IS_PACKED and UNSCALES else 0))
    target += tl.load(row + (1 if IS_PACKED and not UNSCALES else 0))
    # The exponent that `scales_for` gives, from the peak's bits.
    bits = tl.load(peaks + tl.load(row + 3)).to(tl.int32, bitcast=True)
    exponent = tl.minimum(_PEAK_EXPONENT - tl.where(bits == 0, 0, (bits >> 23) - 126), 126)
    scale = ((127 - exponent if UNSCALES else 127 + exponent) << 23).to(tl.float32, bitcast=True)
    length, first = tl.load(row + 2).to(tl.int32), 0
    while first < length:
        places = first + tl.arange(0, WINDOW)
        values = tl.load(source + places, places < length).to(tl.float32) * scale
        if IS_PACKED and not UNSCALES:
            values = values.to(tl.float16).to(tl.float32) * factor
        tl.store(target + places, values, places < length)
        first += WINDOW


def _spans(segments: Sequence[Segment]) -> Iterator[tuple[int, int, int, int]]:
    """
    Cuts gradients into *spans*: runs of at most `_SPAN` consecutive values, each for one Triton program (thread
    block).

    Each of `segments` says where one gradient lies in a flat tensor. For each span, yields `(first index in the flat
    tensor, first index in a message that holds the gradients end to end, length, index into segments)`.
    """
    packed = 0
    for number, segment in enumerate(segments):
        # FSDP2 lays the shards of a tensor out apart from each other, and pads all to the length of the first.
        shards, length = (len(segment.bounds) - 1, segment.bounds[1]) if segment.pitch else (1, segment.size)
        for shard in range(shards):
            for first in range(0, length, _SPAN):
                yield (
                    segment.offset + shard * segment.pitch + first,
                    packed + first,
                    min(_SPAN, length - first),
                    number,
                )
            packed += length


class ScalingTable:
    """
    Launches the Triton kernels that scale the gradients in a flat tensor into float16's range and back.

    Each of `segments` says where one gradient lies in the flat tensor. The methods' argument `table` must be
    `self.on(flat.device)`. That is a tensor with a row for each Triton program (thread block), which says which values
    the program takes.
    """

    def __init__(self, segments: Sequence[Segment]) -> None:
        spans = torch.tensor(list(_spans(segments)), device="cpu")
        self.segments, self._grid = segments, (len(spans),)
        # Copied once to each device. Only the stream that first asks is ordered after that copy.
        self.on = cache(partial(to_device, spans))

    def find_peaks(self, flat: Tensor, table: Tensor, peaks: Tensor) -> None:
        """
        Launches a kernel that writes the largest finite magnitude of each gradient in `flat` into `peaks`.

        `peaks` must hold a zero for each gradient. `table` must be `self.on(flat.device)`, which locates the
        gradients.
        """
        peaks_kernel[self._grid](flat, table, peaks, num_warps=8)

    def scale(self, flat: Tensor, table: Tensor, largest: Tensor, message: Tensor | None, divisor: int) -> None:
        target, is_packed = (flat, False) if message is None else (message, True)
        scale_kernel[self._grid](flat, target, table, largest, 1 / divisor, False, is_packed, num_warps=8)

    def unscale(self, flat: Tensor, table: Tensor, largest: Tensor, message: Tensor | None) -> None:
        source, is_packed = (flat, False) if message is None else (message, True)
        scale_kernel[self._grid](source, flat, table, largest, 1.0, True, is_packed, num_warps=8)
