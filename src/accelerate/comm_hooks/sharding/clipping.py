"""Clips by the true norm when each rank holds only slices of the gradients."""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..layout import flatten
from ..link import Link
from ..registry import attachments_of
from ..torch_internals import without_subclasses


@torch.no_grad()
def clip_grad_norm(parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
    order = float(norm_type)
    gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    norms: dict[Tensor, Tensor] = {}
    for attachment, share in attachments_of(gradients).items():
        link = Link(attachment.group, attachment.count_bytes)
        own = {}
        for slot in (attachment.slots[parameter] for parameter in share):
            if slot.bounds is not None and attachment.partial.are_averaged:
                piece = flatten(gradients[slot.parameter], slot.order)
                piece = piece[slot.bounds[link.rank] : slot.bounds[link.rank + 1]]
                # An empty slice stands in as the one value that leaves the norm as it is.
                piece = piece if len(piece) else piece.new_full((1,), math.inf if order < 0 else 0)
                own[slot.parameter] = vector_norm(piece, order, dtype=torch.promote_types(piece.dtype, torch.float32))
        if own:
            sent = torch.stack([norm.to(attachment.device) for norm in own.values()])
            received = sent.new_empty(link.size, len(sent))
            link.all_gather(received, sent).wait()
            norms.update(zip(own, received.sum(0) if order == 0 else vector_norm(received, order, dim=0)))
    with without_subclasses():
        each = [norms[p] if p in norms else vector_norm(gradient, order) for p, gradient in gradients.items()]
    if not each:
        return torch.zeros(())
    total = vector_norm(torch.stack([norm.to(each[0].device) for norm in each]), order)
    if max_norm != math.inf:
        torch.nn.utils.clip_grads_with_norm_(list(gradients), max_norm, total)
    return total
