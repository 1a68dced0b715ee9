"""Brings small tensors from the host to a device, without making the host wait."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory may wait for the stream, so it goes through pinned memory where there is any."""
    # A replay would read the pinned memory again, long after it was freed.
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("To capture a hook in a CUDA graph, install Triton and first run some steps outside it.")
    return (tensor.pin_memory() if device.type in ("cuda", "xpu") else tensor).to(device, non_blocking=True)
