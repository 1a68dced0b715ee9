"""Averages with the backend's own all-reduce, either in the values' own type or after a cast to 16 bits."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..codecs.cast import CastCodec
from ..runtime.buffers import ALIGNMENT, Request, View
from ..runtime.executor import Job
from ..runtime.transport import Transport
from .base import Collective, Timer
from .fused import fastest_subclass
from .scaler import Packer, Scaler
from .segment import Segment


class _Plan(NamedTuple):
    """
    The precomputed details of one all-reduce, which carries all tensors of a bucket that are sent in the same dtype.

    Args:
        wire: The type in which the values are sent.
        packer: Copies the tensors into one contiguous message, and back.
        memory: Describes the buffer to borrow for that message.
        scaler: Scales the tensors into the range of `wire`, or is `None` if `wire` has the range of their own type.
    """

    wire: torch.dtype
    packer: Packer
    memory: Request
    scaler: Scaler | None


class CastCollective(Collective):
    """
    Averages tensors by casting them to the codec's type and calling the backend's own all-reduce, such as NCCL's.

    Tensors that must be sent uncompressed (`Segment.exact`) are not cast, and take a separate all-reduce. If the
    codec's type has too narrow a range, as float16 has, the other tensors are scaled into that range.

    Args:
        for_shards: Another collective, to which `reduce_scatter` and `all_gather` are passed on.
    """

    def __init__(self, transport: Transport, codec: CastCodec, timer: Timer, for_shards: Collective) -> None:
        self._transport, self._codec, self._timer, self._for_shards = transport, codec, timer, for_shards
        self._plans: dict[tuple, list[_Plan]] = {}

    def connect(self) -> None:
        if not self._codec.has_range_of(torch.float32):
            self._transport.open_group_for_peaks()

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
        """
        Yields the precomputed details (dtype to send, packing, buffer and scaling) of up to two all-reduces for the
        tensors `segments`, whose values have `dtype`.

        The first all-reduce carries the tensors that are cast, and the second those that are sent uncompressed
        (`exact`). An all-reduce that would carry no values is left out.
        """
        for exact, wire in ((False, self._codec.for_vectors(dtype).dtype), (True, dtype)):
            if own := [segment for segment in segments if segment.size and segment.exact == exact]:
                packer, has_range = Packer(own), exact or self._codec.has_range_of(dtype)
                memory = Request("cast", View(0, packer.size * wire.itemsize, dtype=wire))
                yield _Plan(wire, packer, memory, None if has_range else fastest_subclass(Scaler)(own))

    def _average(self, flat: Tensor, plan: _Plan) -> Job:
        """
        Returns a job (a generator of collectives) that averages some tensors of `flat` over the ranks in one
        all-reduce. `plan` says which tensors, and in which dtype they are sent.

        If the tensors need no cast and are adjacent in `flat`, they are usually all-reduced in place. Otherwise they
        are copied into a contiguous buffer, and copied back afterwards.
        """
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
        """
        Returns a job (a generator of collectives) that averages some tensors of `flat` over the ranks in a dtype of
        narrow range, such as float16. `plan` says which tensors, and which dtype.

        The ranks first agree on each tensor's largest magnitude, in a collective that the job waits for itself. Each
        tensor is scaled into the type's range for the all-reduce, and scaled back afterwards.
        """
        transport = self._transport
        with self._timer("encode"):
            largest = scaler.find_peaks(flat)
        # This waits here and does not yield. A job that yields is resumed only when the next job starts, so the values
        # would not be sent until the next bucket is ready.
        transport.agree_on_largest(largest).wait()
        (message,), give_back = transport.buffers.borrow(plan.memory, flat)
        with self._timer("encode"):
            scaler.scale(flat, largest, message, divisor=transport.size)
        yield transport.all_reduce(message)
        with self._timer("decode"):
            scaler.unscale(flat, largest, message)
        give_back()
