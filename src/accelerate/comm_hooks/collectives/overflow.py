"""Makes an overflow in one rank's shard visible on every rank, so that all gradient scalers skip the step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.executor import Job
from ..runtime.transport import Transport
from .segment import Segment


def share_overflows(transport: Transport, flat: Tensor, segments: Sequence[Segment], offsets: Tensor) -> Job:
    """Zeroes other ranks' shards, and puts NaN at the offset of each segment that is not finite on some rank."""
    wide, sums = torch.promote_types(flat.dtype, torch.float32), []
    for segment in segments:
        before, own, after = segment.split(flat, transport.rank)
        before.zero_()
        after.zero_()
        sums.append(own.sum(dtype=wide))
    zero_or_nan = torch.stack(sums) * 0
    # One trip, where an all-reduce would queue behind the next bucket twice.
    from_all = zero_or_nan.new_empty(transport.size, len(segments))
    yield transport.all_gather(from_all, zero_or_nan)
    flat.index_add_(0, offsets, from_all.sum(0).to(flat.dtype))
