"""Helpers for devices that run asynchronously: they read times and small results without making the host wait."""

import time
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from .torch_internals import is_profiling


_NO_RANGE = nullcontext()


def has_streams(device: torch.device) -> bool:
    """Returns whether the communication hooks use streams and events on `device`, which they do on CUDA and XPU."""
    return device.type in ("cuda", "xpu")


def can_be_timed(device: torch.device) -> bool:
    """
    Returns whether the time at which `device` finishes its work can be measured, which is so on CPU, CUDA and XPU.

    On any other device, this package's `Timestamp` reads the host's clock, and so tells only when the work was queued.
    """
    return device.type == "cpu" or has_streams(device)


def current_stream(device: torch.device) -> torch.Stream | None:
    """Returns the current stream of `device`, or `None` unless the device is a CUDA or XPU device."""
    return torch.get_device_module(device).current_stream(device) if has_streams(device) else None


def is_capturing(device: torch.device) -> bool:
    """
    Returns whether the current stream of `device` is being captured into a CUDA graph.

    During a capture, the host must not read a result from the device or wait for the device.
    """
    asks = has_streams(device) and getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return bool(asks and asks())


def refuse_capture(device: torch.device, what: str) -> None:
    """Raises if a CUDA graph is being captured on `device`. `what` names, in the message, what cannot be captured."""
    if is_capturing(device):
        raise RuntimeError(f"{what} cannot be captured in a CUDA graph. `fp16`, `bf16` and the INT hooks on NCCL can.")


def synchronize(device: torch.device) -> None:
    """Waits until `device` has finished all queued work. Does nothing for a CPU."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def adopt_device(device: torch.device) -> None:
    """
    Makes `device` the current GPU of the calling thread. Call this at the start of a thread that uses the device. Does
    nothing unless `device` is a CUDA or XPU device.

    A new thread's current GPU is GPU 0. Leaving a stream's context would switch back to GPU 0, and allocate memory
    there.
    """
    if has_streams(device):
        torch.get_device_module(device).set_device(device)


class Timestamp:
    """
    Marks the moment at which `device` finishes the work that is queued on its current stream now.

    Making a timestamp does not wait. On CUDA and XPU it records an event. On any other device it reads the host's
    clock.

    Attributes:
        event: The recorded event, or `None` on a device without streams.
        is_captured: Whether the event was recorded during a CUDA graph capture. Such an event can order streams, but
            has no time.
    """

    def __init__(self, device: torch.device) -> None:
        self._host_time = time.perf_counter()
        self.event, self.is_captured = None, False
        if has_streams(device):
            module, self.is_captured = torch.get_device_module(device), is_capturing(device)
            self.event = module.Event(enable_timing=not self.is_captured)
            self.event.record(module.current_stream(device))

    def has_passed(self) -> bool:
        """
        Returns, without waiting, whether the device has finished the work that was queued before this timestamp.
        Always true unless the device is a CUDA or XPU device.
        """
        return self.event is None or self.event.query()

    def wait(self) -> None:
        """
        Blocks the host until the device has finished the work that was queued before this timestamp. Returns at once
        unless the device is a CUDA or XPU device.
        """
        if self.event is not None and not self.event.query():
            self.event.synchronize()

    def seconds_since(self, start: "Timestamp") -> float:
        """
        Returns the seconds from `start` to this timestamp. On CUDA and XPU, blocks until the device has finished the
        work that was queued before this timestamp.
        """
        if start.event is None:
            return self._host_time - start._host_time
        self.wait()
        return start.event.elapsed_time(self.event) / 1000


class HostCopy:
    """
    Starts to copy a small tensor from its device to the host, without waiting on CUDA and XPU. Read the copy later
    with `get`. A tensor that is on the CPU already is kept and not copied.

    Attributes:
        arrival: A `Timestamp` for the moment at which the copy is complete.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=has_streams(tensor.device))
        self.arrival = Timestamp(tensor.device)

    def get(self) -> Tensor:
        """
        Returns the tensor that was given to the constructor, on the CPU. Blocks if the copy from the device has not
        finished yet.
        """
        self.arrival.wait()
        return self._copy


def profiler_range(name: str) -> AbstractContextManager:
    """
    Returns a context manager that shows as `comm_hook::<name>` in the torch profiler, or does nothing if no profiler
    runs.
    """
    return torch.profiler.record_function(f"comm_hook::{name}") if is_profiling() else _NO_RANGE
