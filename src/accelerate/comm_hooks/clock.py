"""Reads times and values from a device without making the host wait for it."""

import time

import torch
from torch import Tensor


def has_streams(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


class Mark:
    """The moment at which the device gets through the work queued on its current stream so far."""

    def __init__(self, device: torch.device) -> None:
        self._host_time = time.perf_counter()
        self.event = None
        if has_streams(device):
            module = torch.get_device_module(device)
            self.event = module.Event(enable_timing=True)
            self.event.record(module.current_stream(device))

    def has_passed(self) -> bool:
        return self.event is None or self.event.query()

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()

    def seconds_since(self, start: "Mark") -> float:
        if start.event is None:
            return self._host_time - start._host_time
        self.wait()
        return start.event.elapsed_time(self.event) / 1000


class Readout:
    """A small tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=has_streams(tensor.device))
        self.arrival = Mark(tensor.device)

    def get(self) -> Tensor:
        self.arrival.wait()
        return self._copy
