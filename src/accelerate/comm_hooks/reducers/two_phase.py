"""
Averaging through owners. Each rank sends each owner its encoded share; the owner decodes, sums, encodes again and
sends the result to all. A value is rounded twice, and a rank sends under twice the encoded size, at any world size.

Two ranks need no owners: swapping everything sends the same bytes in one trip, and rounds a value once.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..codecs.base import CastCodec, Codec
from ..executor import Job
from ..layout import Bucket, Slot, Span, join_spans, split_spans
from .base import Context
from .blocks import BlockRun, Message, even_ranges


# Elements in a job, which bounds the memory in flight, and in a chunk, which on a CPU should stay in the cache.
_CPU_SIZES = (2**21, 2**19)
_DEVICE_SIZES = (2**23, 2**23)

# The compressed spans and the exact ones, each with its codec. They travel in one message.
Lanes = Sequence[tuple[Codec, BlockRun]]


def _sum_rows(rows: Tensor) -> Tensor:
    """Adds in an order fixed by rank. That of `sum` depends on the shape, and so on the bucket."""
    count = len(rows)
    while count > 1:
        half = count // 2
        count -= half
        rows[:half].add_(rows[count : count + half])
    return rows[0]


class TwoPhase:
    """
    Args:
        exact_below: Tensors with fewer elements travel exact.
    """

    # Turned off to check, on two GPUs, what three or more would run.
    pairs_swap = True

    def __init__(self, context: Context, exact_below: int) -> None:
        self._link = context.link
        self._stats = context.stats
        self._exact_below = exact_below
        self._is_pair = self.pairs_swap and self._link.size == 2
        self._job_size, self._chunk = _CPU_SIZES if context.device.type == "cpu" else _DEVICE_SIZES
        self._workspaces: dict[tuple, Tensor] = {}

    def all_reduce(self, bucket: Bucket, codec: Codec, finite: list[Tensor] | None = None) -> Iterator[Job]:
        """Averages the slots that every rank needs whole. Appends to `finite` flags that say whether they all were."""
        average = self._swap_whole if self._is_pair else self._all_reduce
        for lanes in self._plan(bucket, codec, scatter=False):
            yield average(bucket.buffer, lanes, finite)

    def scatter(self, bucket: Bucket, codec: Codec, finite: list[Tensor] | None = None) -> Iterator[Job]:
        """The first phase alone, for slots with `bounds`."""
        parts = self._plan(bucket, codec, scatter=True)
        for lanes in parts:
            yield self._scatter(bucket, lanes, finite, last=lanes is parts[-1])

    def _plan(self, bucket: Bucket, codec: Codec, scatter: bool) -> list[Lanes]:
        codecs = (codec, CastCodec(bucket.buffer.dtype))
        key = (codec.planes, scatter)
        if key not in bucket.layout.plans:
            bucket.layout.plans[key] = self._make_runs(bucket, codecs, scatter)
        return [[lane for lane in zip(codecs, runs) if lane[1].shard] for runs in bucket.layout.plans[key]]

    def _make_runs(self, bucket: Bucket, codecs: Sequence[Codec], scatter: bool) -> list[tuple[BlockRun, ...]]:
        layout, ranks = bucket.layout, self._link.size
        slots = [slot for slot in layout.spans if (slot.bounds is not None) == scatter]
        if not slots:
            return []
        parts = math.ceil(sum(slot.size for slot in slots) / self._job_size)
        exact = [slot for slot in slots if slot.exact or slot.size < self._exact_below]
        lossy = [slot for slot in slots if not slot.exact and slot.size >= self._exact_below]
        if lossy and parts == 1 and not scatter:
            # Encoding small tensors too, for the exact lane to overwrite, saves cutting the bucket up around them.
            lossy += [slot for slot in exact if slot.size < self._exact_below and slot.size % codecs[0].block == 0]

        def groups(chosen: list[Slot], block: int) -> list[list[Span]]:
            if scatter:
                return [[layout.owned_span(slot, rank) for slot in chosen] for rank in range(ranks)]
            return [join_spans(sorted(layout.spans[slot] for slot in chosen), block)]

        lanes, shards = [], 1 if self._is_pair and not scatter else ranks
        for chosen, codec in zip((lossy, exact), codecs):
            # Short spans then share a chunk, instead of each taking one between two long ones.
            longest_first = [sorted(spans, key=lambda span: -span.size) for spans in groups(chosen, codec.block)]
            by_part = zip(*(split_spans(spans, parts) for spans in longest_first))
            lanes.append([BlockRun(codec.block, part, shards, self._chunk) for part in by_part])
        return list(zip(*lanes))

    def _workspace(self, name: str, codec: Codec, device: torch.device, *shape: int) -> Tensor:
        """Shared by all jobs, so it holds nothing across a collective."""
        key, size = (name, codec.dtype, device), math.prod(shape) * codec.block
        if key not in self._workspaces or len(self._workspaces[key]) < size:
            self._workspaces[key] = torch.empty(size, dtype=codec.dtype, device=device)
        return self._workspaces[key][:size].view(*shape, codec.block)

    def _encode(self, codec: Codec, values: Tensor, planes: Sequence[Tensor], first: int, sender: int) -> None:
        scratch = self._workspace("scratch", codec, values.device, len(values))
        codec.encode(values, [plane[first : first + len(values)] for plane in planes], scratch, sender)

    def _encode_shards(self, buffer: Tensor, lanes: Lanes, shards: int) -> Message:
        device = buffer.device
        with self._stats.timing("encode"):
            message = Message(lanes, shards, device)
            for (codec, run), sections in zip(lanes, message.planes):
                staged = [] if run.by_shard else codec.empty(run.shard * shards, device)
                for first, last in run.chunks:
                    values = run.read(buffer, first, last, self._workspace("values", codec, device, last - first))
                    planes = staged or [section[first // run.shard] for section in sections]
                    self._encode(codec, values, planes, first if staged else first % run.shard, self._link.rank)
                for section, plane in zip(sections, staged):
                    section.copy_(plane.view_as(section))
        return message

    def _send_shares(self, buffer: Tensor, lanes: Lanes) -> tuple[Message, object]:
        sent = self._encode_shards(buffer, lanes, self._link.size)
        received = Message(lanes, self._link.size, buffer.device)
        return received, self._link.all_to_all(received.data, sent.data)

    def _to_fill(self, buffer: Tensor, codec: Codec, run: BlockRun) -> Iterator[tuple[int, int, Tensor]]:
        """Each chunk's blocks, with a tensor for their values. It is in the bucket once the caller has moved on."""
        for first, last in run.chunks:
            staging = self._workspace("values", codec, buffer.device, last - first)
            values = run.destination(buffer, first, last, staging)
            yield first, last, values
            if values is staging:
                run.write(buffer, first, values)

    def _swap_whole(self, buffer: Tensor, lanes: Lanes, finite: list[Tensor] | None) -> Job:
        device = buffer.device
        both = Message(lanes, 2, device)
        yield self._link.all_gather(both.data, self._encode_shards(buffer, lanes, 1).data[0])
        with self._stats.timing("decode"):
            for (codec, run), sections in zip(lanes, both.planes):
                for first, last, values in self._to_fill(buffer, codec, run):
                    other = self._workspace("scratch", codec, device, last - first)
                    for rank, half in enumerate((values, other)):
                        planes = [section[rank : rank + 1, first:last] for section in sections]
                        codec.decode(planes, half.unsqueeze(0), range(rank, rank + 1), factor=0.5)
                    values.add_(other)
                if finite is not None:
                    finite.append(sections[-1].isfinite().all())

    def _means(self, codec: Codec, planes: Sequence[Tensor]) -> Iterator[tuple[int, Tensor]]:
        """The average of this rank's shard, a chunk at a time, each with its first block."""
        ranks, blocks, _ = planes[0].shape
        for first, last in even_ranges(0, blocks, self._chunk // (ranks * codec.block)):
            shares = self._workspace("values", codec, planes[0].device, ranks, last - first)
            codec.decode([plane[:, first:last] for plane in planes], shares, range(ranks), factor=1 / ranks)
            yield first, _sum_rows(shares)

    def _all_reduce(self, buffer: Tensor, lanes: Lanes, finite: list[Tensor] | None) -> Job:
        link, device = self._link, buffer.device
        # Which rank owns a block depends on the bucket, so all owners encode as one extra sender.
        owner = range(link.size, link.size + 1)
        shares, work = self._send_shares(buffer, lanes)
        yield work
        with self._stats.timing("encode"):
            reply = Message(lanes, 1, device)
            for (codec, _), received, sections in zip(lanes, shares.planes, reply.planes):
                for first, mean in self._means(codec, received):
                    self._encode(codec, mean, [section[0] for section in sections], first, owner.start)
        yield link.all_gather(shares.data, reply.data[0])
        with self._stats.timing("decode"):
            for (codec, run), sections in zip(lanes, shares.planes):
                joined = [] if run.by_shard else [section.flatten(0, 1)[None] for section in sections]
                for first, last, values in self._to_fill(buffer, codec, run):
                    rank, start = (0, first) if joined else divmod(first, run.shard)
                    planes = [plane[rank : rank + 1, start : start + last - first] for plane in joined or sections]
                    codec.decode(planes, values.unsqueeze(0), owner)
                if finite is not None:
                    finite.append(sections[-1].isfinite().all())

    def _scatter(self, bucket: Bucket, lanes: Lanes, finite: list[Tensor] | None, last: bool) -> Job:
        if lanes:
            shares, work = self._send_shares(bucket.buffer, lanes)
            yield work
            with self._stats.timing("decode"):
                for (codec, run), received in zip(lanes, shares.planes):
                    for first, mean in self._means(codec, received):
                        run.write(bucket.buffer, self._link.rank * run.shard + first, mean)
        if last:
            yield from self._share_overflows(bucket, finite)

    def _share_overflows(self, bucket: Bucket, finite: list[Tensor] | None) -> Job:
        """Only its owner has seen that a slice is not finite, but every rank's scaler must skip the step."""
        buffer, layout, rank = bucket.buffer, bucket.layout, self._link.rank
        slots = [slot for slot in layout.spans if slot.bounds is not None]
        with self._stats.timing("decode"):
            for span in layout.foreign_spans(rank):
                span.of(buffer).zero_()
            wide = torch.promote_types(buffer.dtype, torch.float32)
            zero_or_nan = torch.stack([layout.owned_span(slot, rank).of(buffer).sum(dtype=wide) for slot in slots]) * 0
        # One trip, where an all-reduce would queue behind the next bucket twice.
        from_all = zero_or_nan.new_empty(self._link.size, len(slots))
        yield self._link.all_gather(from_all, zero_or_nan)
        zero_or_nan = from_all.sum(0)
        if "starts" not in layout.plans:
            layout.plans["starts"] = torch.tensor([layout.spans[slot].start for slot in slots], device=buffer.device)
        buffer.index_add_(0, layout.plans["starts"], zero_or_nan.to(buffer.dtype))
        if finite is not None:
            finite.append(zero_or_nan.isfinite().all())
