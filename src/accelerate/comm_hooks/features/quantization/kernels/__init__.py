"""Implementations of the quantized wire format. Each reads what any other wrote, and decodes it to the same bits."""

import importlib
import sys
from functools import cache
from types import ModuleType

import torch

from . import torch_ops


# By type of device. ROCm's devices are of type "cuda" too.
_uses_triton = {"cuda": True}
_TRITON_KERNELS = f"{__name__}.triton_gpu"


@cache
def _choose(device_type: str) -> tuple[ModuleType, str]:
    if device_type != "cpu":
        return torch_ops, "torch operations"
    try:
        from . import numba_cpu
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "numba"
        remedy = "install the extra `accelerate[kernels]`, or `pip install numba`" if missing else f"fix this: {error}"
        return torch_ops, f"torch operations. For numba's faster kernels, {remedy.rstrip('.')}"
    return numba_cpu, "numba's fused kernels"


def triton_for(device: torch.device) -> bool:
    """Whether Triton's kernels run on `device`. They take whole payloads, through `FusedTables`."""
    uses_triton = _uses_triton.get(device.type, False)
    if uses_triton and _TRITON_KERNELS not in sys.modules:
        try:
            importlib.import_module(_TRITON_KERNELS)
        except Exception as error:
            give_up_on_triton(device, error)
            return False
    return uses_triton


def give_up_on_triton(device: torch.device, error: Exception) -> None:
    _uses_triton[device.type] = False
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    # A compiler's error quotes the source, and ends with the cause.
    cause = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2][:200]}"
    print(f"Triton is missing or cannot compile ({cause}), so the codecs run on slower torch operations.", flush=True)


def use_triton_on_cpus(enabled: bool) -> None:
    """For checks without a GPU. Triton's interpreter must be on: TRITON_INTERPRET=1."""
    _uses_triton["cpu"] = enabled


def kernels_for(device: torch.device) -> ModuleType:
    """The module with the fastest `encode` and `decode` for `device`. The first call compiles it, or loads it."""
    return _choose(device.type)[0]


def describe_kernels(device: torch.device) -> str:
    """Names the kernels that a hook uses, and says how to get faster ones if there are any."""
    return "Triton's fused kernels" if triton_for(device) else _choose(device.type)[1]
