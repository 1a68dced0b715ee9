"""Brings small tensors from the host to a device, without making the host wait."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory may wait for the stream, so it goes through pinned memory where there is any."""
    return (tensor.pin_memory() if device.type in ("cuda", "xpu") else tensor).to(device, non_blocking=True)


class DeviceCopies:
    """A constant that is copied once to each device. Only the stream that first asks is ordered after that."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._copies: dict[torch.device, Tensor] = {}

    def on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = to_device(self._tensor, device)
        return self._copies[device]
