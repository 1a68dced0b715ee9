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
    """Each tensor's peak, or 0 if the peak is not finite. NaN and inf then travel in the values, at any scale."""
    return peaks(tensors).nan_to_num_(0, 0)


def scales_for(largest: Tensor, exponent: int = PEAK_EXPONENT) -> Tensor:
    """The powers of two that bring each value of `largest` just under `2**exponent`."""
    # Each scale must have a reciprocal.
    limit = 1022 if largest.dtype == torch.float64 else 126
    return torch.exp2((exponent - largest.frexp().exponent).clamp_(-limit, limit).to(largest.dtype))


class Packer:
    """
    Copies some segments of a flat tensor to and from a message, in which the segments lie end to end.

    Attributes:
        size: The number of values in the message.
    """

    def __init__(self, segments: Iterable[Segment]) -> None:
        self.runs: list[slice] = []
        for where in (segment.indices for segment in segments):
            follows_last = self.runs and self.runs[-1].stop == where.start
            self.runs.append(slice(self.runs.pop().start, where.stop) if follows_last else where)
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
    Takes steps 1, 3 and 4 for some segments of a flat tensor. In each method, `largest` is the result of step 2.

    This class uses torch's operations, which take a launch for each tensor on a GPU. `FusedScaler` takes one for all.
    """

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments, self._packer = segments, Packer(segments)
        self._slices = [segment.indices for segment in segments]

    def _views(self, flat: Tensor) -> list[Tensor]:
        if pitch := self.segments[0].pitch:
            return [flat.view(-1, pitch)[:, each.offset : each.offset + each.bounds[1]] for each in self.segments]
        return [flat[where] for where in self._slices]

    def find_peaks(self, flat: Tensor) -> Tensor:
        return finite_peaks(self._views(flat))

    def scale(self, flat: Tensor, largest: Tensor, message: Tensor | None = None, factor: float = 1.0) -> None:
        """
        Multiplies each segment by its scale and by `factor`.

        The results are packed into `message` if there is one, and `flat` may then hold anything. Without a message,
        the results replace the values in `flat`.
        """
        multiply_each(self._views(flat), scales_for(largest).mul_(factor))
        if message is not None:
            self._packer.pack(flat, message)

    def unscale(self, flat: Tensor, largest: Tensor, message: Tensor | None = None) -> None:
        """Writes each segment, divided by its scale, into `flat`. The values come from `message` if there is one."""
        if message is not None:
            self._packer.unpack(message, flat)
        multiply_each(self._views(flat), scales_for(largest).reciprocal_())
