"""Refuses a step in which each rank's slices would not add up to what an unsharded optimizer does."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...runtime.transport import Transport
from ..slices import Slice
from .placement import Placement


def require_unchanged(placements: Mapping[Tensor, Placement]) -> None:
    """Raises if a parameter has been resized, or tied to another, since it was placed."""
    if any(placement.bounds and placement.bounds[-1] != p.numel() for p, placement in placements.items()):
        raise RuntimeError("A parameter was resized after its optimizer was sharded. Resize it before `prepare`.")
    addresses = [(parameter.device, parameter.data_ptr()) for parameter in placements if parameter.numel()]
    if len(set(addresses)) < len(addresses):
        raise RuntimeError(
            "Two parameters share their memory, so a sharded optimizer would lose one's update. Tie them by making "
            "them one `Parameter`, as in `head.weight = embedding.weight`, before `prepare`."
        )


def _extremes(gradient: Tensor | None) -> Tensor:
    """The least and the greatest value. Unlike a sum, they are the same on any hardware."""
    if gradient is not None and not isinstance(gradient, Slice):
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        if values.numel():
            return torch.stack((values.real if values.is_complex() else values).aminmax()).float().nan_to_num()
    return torch.zeros(2)


@torch.no_grad()
def require_alike(parameters: list[Tensor], transport: Transport, device: torch.device) -> None:
    """Raises on every rank if their gradients differ, as far as the extremes show. All ranks must call it."""
    own = torch.cat([_extremes(parameter.grad).to(device) for parameter in parameters])
    everyone = own.new_empty(transport.size, len(own))
    transport.all_gather(everyone, own).wait()
    if not (everyone == own).all():
        raise RuntimeError(
            "The ranks' gradients differ, so the sharded optimizer cannot step: DDP has not averaged them. Call the "
            "model that `prepare` returned, run the last backward outside `no_sync`, and change a parameter's dtype "
            "or device only before `prepare`."
        )
