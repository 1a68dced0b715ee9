"""Reads times and values from a device without making the host wait for it."""

import time
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from .torch_internals import is_profiling


_NO_RANGE = nullcontext()


def has_streams(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


def is_supported(device: torch.device) -> bool:
    """Whether work on `device` can be timed. If not, a `Timestamp` tells only when the host queued it."""
    return device.type == "cpu" or has_streams(device)


def current_stream(device: torch.device) -> torch.Stream | None:
    return torch.get_device_module(device).current_stream(device) if has_streams(device) else None


def is_capturing(device: torch.device) -> bool:
    """Whether work on `device` is being recorded into a CUDA graph, where the host may not ask about any of it."""
    asks = has_streams(device) and getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return bool(asks and asks())


def refuse_capture(device: torch.device, what: str) -> None:
    if is_capturing(device):
        raise RuntimeError(f"{what} cannot be captured in a CUDA graph. `fp16`, `bf16` and the INT hooks on NCCL can.")


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def adopt_device(device: torch.device) -> None:
    """Makes `device` current. A new thread starts on GPU 0, where leaving a stream's context would take memory."""
    if has_streams(device):
        torch.get_device_module(device).set_device(device)


class Timestamp:
    """
    The moment at which the device gets through the work queued on its current stream so far.

    Attributes:
        is_captured: Whether it is part of a CUDA graph. It then only orders streams, and has no time.
    """

    def __init__(self, device: torch.device) -> None:
        self._host_time = time.perf_counter()
        self.event, self.is_captured = None, False
        if has_streams(device):
            module, self.is_captured = torch.get_device_module(device), is_capturing(device)
            self.event = module.Event(enable_timing=not self.is_captured)
            self.event.record(module.current_stream(device))

    def has_passed(self) -> bool:
        return self.event is None or self.event.query()

    def wait(self) -> None:
        if self.event is not None and not self.event.query():
            self.event.synchronize()

    def seconds_since(self, start: "Timestamp") -> float:
        if start.event is None:
            return self._host_time - start._host_time
        self.wait()
        return start.event.elapsed_time(self.event) / 1000


class HostCopy:
    """Copies a small tensor to the host without waiting for it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=has_streams(tensor.device))
        self.arrival = Timestamp(tensor.device)

    def get(self) -> Tensor:
        self.arrival.wait()
        return self._copy


def profiler_range(name: str) -> AbstractContextManager:
    """A named range in the torch profiler, if that is running."""
    return torch.profiler.record_function(f"comm_hook::{name}") if is_profiling() else _NO_RANGE
