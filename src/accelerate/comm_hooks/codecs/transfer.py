"""Copies small tensors from the host to a device, without making the host wait."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """
    Returns the CPU tensor `tensor` on `device`, without waiting for the work that is queued on the device.

    A copy from ordinary, pageable memory may make the host wait for the stream. So on CUDA and XPU the tensor is first
    copied to pinned memory. For a CUDA device, raises while a CUDA graph is being captured.
    """
    # Each replay of the graph would read the pinned memory again, long after that memory was freed.
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("To capture a hook in a CUDA graph, install Triton and first run some steps outside it.")
    return (tensor.pin_memory() if device.type in ("cuda", "xpu") else tensor).to(device, non_blocking=True)
