"""Brings small tensors from the host to a device, without making the host wait."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory may wait for the stream, so it goes through pinned memory where there is any."""
    return (tensor.pin_memory() if device.type in ("cuda", "xpu") else tensor).to(device, non_blocking=True)
