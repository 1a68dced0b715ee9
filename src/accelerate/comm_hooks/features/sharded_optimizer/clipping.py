"""Clips by the true norm when each rank holds only shards of the gradients."""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ...collectives.memory_order import flatten
from ...runtime.batched import norms
from ...runtime.transport import Transport
from .gradient_slice import scale_all
from .partial_gradients import partial_gradients_of
from .slices import without_guard


@torch.no_grad()
def clip_grad_norm(parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
    """As torch's `clip_grad_norm_`, but every rank must call it."""
    order = float(norm_type)
    gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    whole, each = dict(gradients), []
    for partial, own in partial_gradients_of(gradients).items():
        specs, handle = [partial.hook.specs[parameter] for parameter in own if partial.are_averaged], partial.handle
        partial.require_averaged(specs)
        transport, shards = Transport(handle.group, handle.topology, handle.meter.count_bytes), []
        for spec in specs:
            if spec.bounds is not None:
                shard = flatten(without_guard(whole.pop(spec.parameter)), spec.order)
                shard = shard[spec.bounds[transport.rank] : spec.bounds[transport.rank + 1]]
                # An empty shard stands in as the one value that leaves the norm as it is.
                shards.append(shard if len(shard) else shard.new_full((1,), math.inf if order < 0 else 0))
        if shards:
            sent = norms(shards, order).to(handle.device)
            received = sent.new_empty(transport.size, len(sent))
            transport.all_gather(received, sent).wait()
            each.append(received.sum(0) if order == 0 else vector_norm(received, order, dim=0))
    each += [vector_norm(gradient, order)[None] for gradient in whole.values()]
    if not each:
        return torch.zeros(())
    total = vector_norm(torch.cat([norm.to(each[0].device) for norm in each]), order)
    if max_norm != math.inf:
        scale_all(list(gradients.values()), (max_norm / (total + 1e-6)).clamp(max=1.0))
    return total
