"""
Holds the three implementations of the quantizer, and chooses the fastest one that works on a device.

- `torch_ops.py` is the reference and runs on any device. Start reading there, since it lists the algorithm's steps.
- `numba_cpu.py` runs on CPUs, if numba is installed.
- `triton_gpu.py` launches the kernels of the other `triton_*.py` files on GPUs, if Triton works.

Ranks with different implementations can train together. Each implementation decodes what any other has encoded, and
all of them decode to exactly the same bits.
"""

import importlib
import sys
from functools import cache
from types import ModuleType

import torch

from . import torch_ops


# Whether to use Triton, for each type of device. ROCm's devices have the type "cuda" too.
_uses_triton = {"cuda": True}
_TRITON_KERNELS = f"{__name__}.triton_gpu"


@cache
def _choose(device_type: str) -> tuple[ModuleType, str]:
    """
    Returns the module that quantizes on `device_type` without Triton, and a description of that module for the user.

    The module is `numba_cpu` for a CPU if that can be imported, and otherwise `torch_ops`. If the import fails, the
    description says how to fix that.
    """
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
    """
    Returns whether the Triton kernels that quantize and scale gradients should be used on `device`.

    That is so for CUDA and ROCm devices until Triton has failed, and for a CPU only after `use_triton_on_cpus(True)`.
    The first such call imports the kernels. If that import fails, the call prints why and returns false.
    """
    uses_triton = _uses_triton.get(device.type, False)
    if uses_triton and _TRITON_KERNELS not in sys.modules:
        try:
            importlib.import_module(_TRITON_KERNELS)
        except Exception as error:
            give_up_on_triton(device, error)
            return False
    return uses_triton


def give_up_on_triton(device: torch.device, error: Exception) -> None:
    """
    Turns Triton off for all devices of this type in this process, and prints the root cause of `error`.

    Called when Triton's kernels fail to import, compile or launch. The codecs then use torch operations.
    """
    _uses_triton[device.type] = False
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    # A compiler's error quotes the source, and ends with the cause.
    last_line = str(error).strip().rpartition("\n")[2]
    cause = f"{type(error).__name__}: {last_line[:200]}"
    print(f"Triton is missing or cannot compile ({cause}), so the codecs run on slower torch operations.", flush=True)


def use_triton_on_cpus(enabled: bool) -> None:
    """
    Turns Triton's kernels on or off for CPU tensors, so that the kernels can be checked without a GPU.

    Triton runs on a CPU only in its interpreter, so the environment must have `TRITON_INTERPRET=1`.
    """
    _uses_triton["cpu"] = enabled


def kernels_for(device: torch.device) -> ModuleType:
    """
    Returns the module whose `encode` and `decode` quantize and dequantize gradients on `device`.

    The module is `numba_cpu` for a CPU with a working numba, and otherwise `torch_ops`. The first call for a CPU
    compiles numba's kernels, or loads them from the disk cache. Triton's kernels are never returned, because
    `FusedTables` launches them without going through the codec.
    """
    return _choose(device.type)[0]


def describe_kernels(device: torch.device) -> str:
    """
    Returns a phrase for the user that says what quantizes gradients on `device`: Triton, numba or torch operations.

    For a CPU on which numba cannot be imported, the phrase also says how to fix that.
    """
    return "Triton's fused kernels" if triton_for(device) else _choose(device.type)[1]
