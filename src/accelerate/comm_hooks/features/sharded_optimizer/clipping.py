"""Clips gradients by their total norm when each rank holds only shards of them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ...preparation.registry import process_registry
from ...runtime.batched import norms, scale_each
from .gradients import gradients_of
from .guard import without_guard
from .placement import Placement


@torch.no_grad()
def clip_grad_norm(parameters: list[Tensor], max_norm: float, norm_type: float, clip_whole: Callable) -> Tensor:
    """
    Does what torch's `clip_grad_norm_` does, also if some gradients are sharded, and returns the total norm.

    Each rank takes the norms of its own shards. The ranks all-gather these norms, so that each computes the same total
    and scales by the same factor. If any gradient is sharded, this is a collective, and every rank must call it.

    Args:
        max_norm: The largest total norm to allow. With infinity, sharded gradients are only measured.
        clip_whole: torch's `clip_grad_norm_`, which does the work if no gradient is sharded.
    """
    gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    models = gradients_of(gradients) if process_registry().spread_states else {}
    if not any(model.are_sharded for model in models):
        return clip_whole(parameters, max_norm, norm_type=norm_type)
    # The loop removes the sharded gradients from `whole`. `tensor_norms` collects one norm for each gradient.
    order, whole, tensor_norms = float(norm_type), dict(gradients), []
    for model, own in models.items():
        specs, transport = [model.hook.specs[parameter] for parameter in own if model.are_averaged], model.transport
        model.require_averaged(specs)
        shards = [
            Placement(spec.order, spec.bounds).shard_of(without_guard(whole.pop(spec.parameter)), transport.rank)
            for spec in specs
            if spec.bounds is not None
        ]
        if shards:
            # Not every norm is defined for an empty shard, so use one value that leaves the total unchanged.
            shards = [shard if len(shard) else shard.new_full((1,), math.inf if order < 0 else 0) for shard in shards]
            work, received = transport.gather_vectors(norms(shards, order).to(model.handle.device))
            work.wait()
            tensor_norms.append(received.sum(0) if order == 0 else vector_norm(received, order, dim=0))
    tensor_norms += [vector_norm(gradient, order)[None] for gradient in whole.values()]
    total = vector_norm(torch.cat([norm.to(tensor_norms[0].device) for norm in tensor_norms]), order)
    if max_norm != math.inf:
        scale_each([without_guard(each) for each in gradients.values()], (max_norm / (total + 1e-6)).clamp(max=1.0))
    return total
