"""Implementations of the quantized wire format. Each reads what any other wrote, and decodes it to the same bits."""

from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from ..tiles import TileTable
from ..wire_format import Format
from . import torch_ops


class Kernels(Protocol):
    def encode(self, format: Format, values: Tensor, table: TileTable, payload: Tensor, salt: int) -> None: ...

    def decode(self, format: Format, payloads: Tensor, table: TileTable, out: Tensor, factor: float) -> None: ...


@cache
def _choose(device_type: str) -> tuple[Kernels, str]:
    if device_type != "cpu":
        return torch_ops, "torch operations"
    try:
        from . import numba_cpu
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "numba"
        remedy = "install the extra `accelerate[kernels]`, or `pip install numba`" if missing else f"fix this: {error}"
        return torch_ops, f"torch operations. For numba's faster kernels, {remedy.rstrip('.')}"
    return numba_cpu, "numba's fused kernels"


def kernels_for(device: torch.device) -> Kernels:
    """The fastest kernels that this process has for `device`. The first call compiles them, or loads their cache."""
    return _choose(device.type)[0]


def describe_kernels(device: torch.device) -> str:
    """Names those kernels, and says how to get faster ones if there are any."""
    return _choose(device.type)[1]
