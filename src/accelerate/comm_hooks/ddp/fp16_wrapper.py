"""Keeps gradients within float16's range when a user's own hook runs under `comm_wrapper="fp16"`."""

import torch
import torch.distributed as dist

from ..collectives.scaler import finite_peaks, scales_for
from ..runtime.batched import multiply_each
from ..runtime.transport import Transport
from .registration import BucketCallback


# A tensor whose largest magnitude is between about 2**-10 and 2**10 is not scaled. The user's hook may be nonlinear,
# so it should see the true values whenever they fit.
_SAFE_EXPONENT = 10


def in_fp16_range(hook: BucketCallback, group: dist.ProcessGroup) -> BucketCallback:
    """
    Returns a wrapper around `hook`, a communication hook that casts to float16, that prevents overflow and underflow.

    For each bucket, the ranks first agree on each gradient's largest magnitude, in a small blocking collective. A
    gradient that is very large or very small is multiplied by a power of two before `hook` runs, and is divided again
    when the hook's future completes. A bucket goes to `hook` unchanged if it is sparse, 16-bit or empty, or if its
    size is not the sum of its parameters' sizes.
    """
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
