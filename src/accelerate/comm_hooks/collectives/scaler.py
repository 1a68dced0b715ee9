"""
Scales tensors into the range of a narrower type, such as float16, so that no value overflows or vanishes on the wire.

1. Each rank finds each tensor's *peak*, which is the largest magnitude among the tensor's values.
2. The ranks agree on the largest peak of each tensor.
3. Each rank multiplies the tensor by the power of two that brings that peak just under `2**PEAK_EXPONENT`. A power of
   two rounds nothing.
4. After the exchange, each rank divides the average by the same power of two.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..runtime.batched import multiply_each, peaks
from .segment import Segment


# float16 ends just under 2**16, so this leaves room for the rounding of a sum.
PEAK_EXPONENT = 15


def finite_peaks(tensors: Sequence[Tensor]) -> Tensor:
    """
    Returns a vector with the largest magnitude in each of `tensors`, or 0 for a tensor that holds inf or NaN.

    Such a tensor needs no particular scale: its inf and NaN reach the other ranks in the values themselves.
    """
    return peaks(tensors).nan_to_num_(0, 0)


def scales_for(largest: Tensor, exponent: int = PEAK_EXPONENT) -> Tensor:
    """
    Returns, for each magnitude in `largest`, the power of two that brings it into `[2**(exponent - 1), 2**exponent)`.

    The scales are clamped, so that each scale and its reciprocal are finite. A magnitude of 0 gets the scale
    `2**exponent`.
    """
    # Beyond these exponents, a scale or its reciprocal would not be a normal number.
    limit = 1022 if largest.dtype == torch.float64 else 126
    return torch.exp2((exponent - largest.frexp().exponent).clamp_(-limit, limit).to(largest.dtype))


class Packer:
    """
    Copies some segments (tensors) of a flat tensor into a contiguous tensor (the message), one after the other, and
    back again.

    The message may have another type than the flat tensor, in which case the copies also cast.

    Attributes:
        runs: The slices of the flat tensor that are copied. Adjacent segments share a slice.
        size: The number of values in the message.
    """

    def __init__(self, segments: Iterable[Segment]) -> None:
        self.runs: list[slice] = []
        for where in (segment.indices for segment in segments):
            if self.runs and self.runs[-1].stop == where.start:
                self.runs[-1] = slice(self.runs[-1].start, where.stop)
            else:
                self.runs.append(where)
        self._sizes = [run.stop - run.start for run in self.runs]
        self.size = sum(self._sizes)

    def pack(self, flat: Tensor, message: Tensor) -> None:
        for run, part in zip(self.runs, message.split_with_sizes(self._sizes)):
            part.copy_(flat[run])

    def unpack(self, message: Tensor, flat: Tensor) -> None:
        for run, part in zip(self.runs, message.split_with_sizes(self._sizes)):
            flat[run] = part


class Scaler:
    """
    Multiplies each of some segments (tensors) of a flat tensor by its own power of two, so that it fits float16, and
    undoes that.

    Call `find_peaks`, take the maximum of its result over the ranks, and pass that as `largest` to `scale` before the
    exchange and to `unscale` after it.

    This class uses torch operations, which take a kernel launch for each tensor on a GPU. The subclass `FusedScaler`
    takes one launch for all tensors.
    """

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments, self._packer = segments, Packer(segments)
        self._slices = [segment.indices for segment in segments]

    def _views(self, flat: Tensor) -> list[Tensor]:
        """
        Returns a view of `flat` for each tensor that this object scales.

        A view is normally a vector. In FSDP2's layout, where the ranks' slices of a tensor lie apart, a view is a
        matrix with one row for each rank's slice.
        """
        if pitch := self.segments[0].pitch:
            return [flat.view(-1, pitch)[:, each.offset : each.offset + each.bounds[1]] for each in self.segments]
        return [flat[where] for where in self._slices]

    def find_peaks(self, flat: Tensor) -> Tensor:
        """
        Returns a vector with one entry for each tensor of `flat` that this object scales: the tensor's largest
        magnitude on this rank, or 0 if the tensor holds inf or NaN.
        """
        return finite_peaks(self._views(flat))

    def scale(self, flat: Tensor, largest: Tensor, message: Tensor | None = None, divisor: int = 1) -> None:
        """
        Multiplies each segment (tensor) of `flat` by the power of two that brings its entry of `largest` into
        `[2**14, 2**15)`, so that the values fit float16. Only the segments given to the constructor are scaled.
        `largest` holds each segment's largest magnitude on any rank.

        If `message` is given, the results are cast and packed into `message`, the contiguous tensor that will be sent,
        and the segments of `flat` may then hold anything. The message is then divided by `divisor`, after the cast as
        in torch's own hook. Without a message, the results replace the values in `flat`.
        """
        multiply_each(self._views(flat), scales_for(largest))
        if message is not None:
            self._packer.pack(flat, message)
            message.div_(divisor)

    def unscale(self, flat: Tensor, largest: Tensor, message: Tensor | None = None) -> None:
        """
        Divides each segment (tensor) by the power of two that `scale` has applied for the same `largest`, which holds
        each segment's largest magnitude on any rank.

        The values are read from `message`, the contiguous tensor that was sent, if it is given, and otherwise from
        `flat`. The results are written to `flat`.
        """
        if message is not None:
            self._packer.unpack(message, flat)
        multiply_each(self._views(flat), scales_for(largest).reciprocal_())
