"""Keeps gradients within float16's range while torch's wrapper hands them to a hook of the user's."""

import torch
import torch.distributed as dist

from ..collectives.scaler import finite_peaks, scales_for
from ..runtime.batched import multiply_each
from ..runtime.transport import Transport
from .registration import BucketCallback


# The hook sees a tensor as it is if its largest value lies within 2 to this power of 1. It may be nonlinear.
_SAFE_EXPONENT = 10


def in_fp16_range(hook: BucketCallback, group: dist.ProcessGroup) -> BucketCallback:
    """`hook`, with each tensor that would overflow or vanish scaled by a power of two until it returns."""
    transport = Transport(group)

    def scaled(bucket: dist.GradBucket) -> torch.futures.Future:
        buffer = bucket.buffer()
        sizes = [parameter.numel() for parameter in bucket.parameters() if parameter.numel()]
        if buffer.is_sparse or buffer.element_size() <= 2 or sum(sizes) != buffer.numel() or not sizes:
            return hook(bucket)
        transport.agree_on_largest(largest := finite_peaks(views := buffer.split(sizes))).wait()
        scales = scales_for(largest, 1)
        multiply_each(views, scales.masked_fill_(scales.log2().abs() <= _SAFE_EXPONENT, 1))

        def unscale(future: torch.futures.Future) -> torch.Tensor:
            buffer.copy_(future.value())
            multiply_each(views, scales.reciprocal())
            return buffer

        return hook(bucket).then(unscale)

    return scaled
