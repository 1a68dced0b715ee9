"""
Keeps a lossy hook from encoding an average again when a loop accumulates without `no_sync`.

DDP then hands over the last average plus the new gradient. The average is taken out first, and added back afterwards.
"""

import torch
from torch import Tensor

from ..averaging.base import GradientSync
from ..averaging.bucket import Bucket, ParameterSpec
from ..averaging.loop import LoopWatch
from ..collectives.memory_order import flatten
from ..runtime.digests import differ
from ..runtime.torch_internals import after_backward
from ..runtime.transport import Transport


_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _checksum(tensor: Tensor) -> Tensor:
    """The sum of the values' bits, which is the same on any hardware. It is never zero, which stands for no tensor."""
    integer = _INTEGERS[tensor.element_size()]
    return tensor.view(integer).sum(dtype=integer).long() * 2 + 1


class EarlierAverages:
    """
    Copies the gradients that the loop has kept, for one sync.

    Args:
        count: The number of the model's parameters.

    Attributes:
        may_accumulate: Whether any rank may have kept a gradient for this sync.
    """

    def __init__(self, loop: LoopWatch, transport: Transport, device: torch.device, count: int) -> None:
        self._loop, self._transport, self._device, self._count = loop, transport, device, count
        self._copies: dict[ParameterSpec, Tensor] = {}
        loop.observers.append(self._copy)

    def _copy(self, kept: list[ParameterSpec]) -> None:
        self._copies = {s: s.parameter.grad.detach().clone() for s in kept if s.parameter.grad is not None}

    def begin(self, sync: GradientSync, is_lossy: bool) -> bool:
        """Called with the first bucket, in the backward pass. Returns whether there is anything to take out."""
        self._loop.look()
        if sync.joined:
            self._copies.clear()
        self._due = {spec: copy for spec, copy in self._copies.items() if spec in self._loop.unstepped}
        # Ranks agree on this whatever their gradients hold. One that has joined takes no steps.
        self.may_accumulate = (is_lossy and sync.in_join) or bool(self._loop.unstepped)
        if self._copies:
            # Until then, a side stream may be reading them.
            after_backward(self._copies.clear)
        return bool(self._due)

    def take_out(self, bucket: Bucket, sync: GradientSync) -> None:
        """Called before the bucket is sent."""
        if bucket.is_first and self.may_accumulate:
            self._zero_those_that_differ()
        for spec, where in bucket.layout.slices.items() if self._due else ():
            if spec in self._due:
                sync.take_out(bucket.buffer[where], flatten(self._due.pop(spec), spec.order))

    def _zero_those_that_differ(self) -> None:
        """A gradient that the script has changed on only some ranks must be averaged whole, as plain DDP would."""
        checksums = torch.zeros(self._count, dtype=torch.int64, device=self._device)
        for spec, copy in self._due.items():
            checksums[spec.index] = _checksum(copy)
        differs = differ(checksums, self._transport)
        for spec, copy in self._due.items():
            copy.masked_fill_(differs[spec.index].to(copy.device), 0)
