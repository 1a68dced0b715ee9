"""Reads times and values from a device without making the host wait for it."""

import time

import torch
from torch import Tensor


def has_streams(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


def is_supported(device: torch.device) -> bool:
    """On any other, all work shares one stream, and a `Mark` tells only when the host queued it."""
    return device.type == "cpu" or has_streams(device)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def adopt_device(device: torch.device) -> None:
    """For a new thread, which starts on GPU 0: leaving a stream's context there would take memory on that GPU."""
    if has_streams(device):
        torch.get_device_module(device).set_device(device)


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
