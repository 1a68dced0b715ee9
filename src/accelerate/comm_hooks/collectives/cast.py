"""All-reduce by the backend itself, in the values' own type or in 16 bits."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..codecs.cast import CastCodec
from ..runtime.buffers import ALIGNMENT, Request, View
from ..runtime.executor import Job
from ..runtime.transport import Transport
from .base import Collective, Timer
from .fused import fastest
from .scaler import Packer, Scaler
from .segment import Segment


class _Plan(NamedTuple):
    """
    One all-reduce, of the segments that travel in the type `wire`.

    Args:
        scaler: Set if `wire` lacks the range of the segments' own type.
    """

    wire: torch.dtype
    packer: Packer
    memory: Request
    scaler: Scaler | None


class CastCollective(Collective):
    """
    Averages with the backend's own all-reduce.

    Args:
        for_shards: Runs the reduce-scatters and all-gathers of this collective.
    """

    def __init__(self, transport: Transport, codec: CastCodec, timer: Timer, for_shards: Collective) -> None:
        self._transport, self._codec, self._timer, self._for_shards = transport, codec, timer, for_shards
        self._plans: dict[tuple, list[_Plan]] = {}

    def all_reduce(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        if (plans := self._plans.get(key := (segments, flat.dtype))) is None:
            plans = self._plans[key] = list(self._make_plans(*key))
        for plan in plans:
            yield self._average(flat, plan) if plan.scaler is None else self._average_scaled(flat, plan, plan.scaler)

    def reduce_scatter(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        return self._for_shards.reduce_scatter(flat, segments)

    def all_gather(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        return self._for_shards.all_gather(flat, segments)

    def _make_plans(self, segments: tuple[Segment, ...], dtype: torch.dtype) -> Iterator[_Plan]:
        """Yields a plan for the segments that the codec rounds, and a plan for the segments that stay exact."""
        for exact, wire in ((False, self._codec.for_vectors(dtype).dtype), (True, dtype)):
            if own := [segment for segment in segments if segment.size and segment.exact == exact]:
                packer, has_range = Packer(own), exact or self._codec.has_range_of(dtype)
                memory = Request("cast", View(0, packer.size * wire.itemsize, dtype=wire))
                yield _Plan(wire, packer, memory, None if has_range else fastest(Scaler)(own))

    def _average(self, flat: Tensor, plan: _Plan) -> Job:
        transport = self._transport
        if plan.wire == flat.dtype and len(plan.packer.runs) == 1:
            values = flat[plan.packer.runs[0]]
            if values.data_ptr() % ALIGNMENT == 0 or transport.sends_directly(values):
                yield transport.all_reduce(values.div_(transport.size))
                return
        (message,), give_back = transport.buffers.borrow(plan.memory, flat)
        with self._timer("encode"):
            plan.packer.pack(flat, message)
            message.div_(transport.size)
        yield transport.all_reduce(message)
        with self._timer("decode"):
            plan.packer.unpack(message, flat)
        give_back()

    def _average_scaled(self, flat: Tensor, plan: _Plan, scaler: Scaler) -> Job:
        transport = self._transport
        with self._timer("encode"):
            largest = scaler.find_peaks(flat)
        # At once. As a stage of the job, this wait would hold the values back until the next bucket arrives.
        transport.agree_on_largest(largest).wait()
        (message,), give_back = transport.buffers.borrow(plan.memory, flat)
        with self._timer("encode"):
            scaler.scale(flat, largest, message, factor=1 / transport.size)
        yield transport.all_reduce(message)
        with self._timer("decode"):
            scaler.unscale(flat, largest, message)
        give_back()
