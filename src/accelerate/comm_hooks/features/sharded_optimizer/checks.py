"""Checks, before a sharded step, that its result will equal that of an unsharded optimizer."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...runtime.batched import peaks
from ...runtime.transport import Transport
from .guard import Guard
from .placement import Placement


def require_unchanged(placements: Mapping[Tensor, Placement]) -> None:
    """
    Raises if a parameter has been resized since it was cut into shards, or if two parameters start at the same memory
    address. `placements` maps each parameter of a sharded optimizer to how it is divided among the ranks.
    """
    if any(placement.bounds and placement.bounds[-1] != p.numel() for p, placement in placements.items()):
        raise RuntimeError("A parameter was resized after its optimizer was sharded. Resize it before `prepare`.")
    addresses = [(parameter.device, parameter.data_ptr()) for parameter in placements if parameter.numel()]
    if len(set(addresses)) < len(addresses):
        raise RuntimeError(
            "Two parameters share their memory, so a sharded optimizer would lose one's update. Tie them by making "
            "them one `Parameter`, as in `head.weight = embedding.weight`, before `prepare`."
        )


def _real_values(gradient: Tensor) -> Tensor:
    """Returns a gradient's values as a dense, real tensor: those stored if it is sparse, the real part if complex."""
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return values.real if values.is_complex() else values


@torch.no_grad()
def require_alike(parameters: list[Tensor], transport: Transport, device: torch.device) -> None:
    """
    Raises on every rank if the ranks hold different gradients for `parameters`, as when DDP has not averaged them.

    Only the largest absolute value of each gradient is compared, and sharded gradients are left out. This is a
    blocking collective, so all ranks must call it.
    """
    zero = torch.zeros(1, device=device)
    gradients = [zero if p.grad is None or isinstance(p.grad, Guard) else _real_values(p.grad) for p in parameters]
    # A maximum involves no rounding, so unlike a sum it comes out the same on any hardware.
    own = peaks([values if values.numel() else zero for values in gradients]).to(device).float().nan_to_num()
    work, everyone = transport.gather_vectors(own)
    work.wait()
    if not (everyone == own).all():
        raise RuntimeError(
            "The ranks' gradients differ, so the sharded optimizer cannot step: DDP has not averaged them. Call the "
            "model that `prepare` returned, run the last backward outside `no_sync`, and change a parameter's dtype "
            "or device only before `prepare`."
        )
