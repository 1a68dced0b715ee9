"""Python's time in a step of GPT-2 on the path of CUDA and NCCL, with a fake process group and no call to a device."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from statistics import quantiles
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from gpu_check.speed import gpt2_shapes
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from accelerate import Accelerator
from accelerate.comm_hooks.config.table import HOOKS


# Each dimension is a 48th, and buckets, jobs and chunks shrink alike. That keeps their number, with little
# arithmetic.
_WIDTH, _SHRINKAGE = 16, 48**2
_LAYOUTS = {"8": (0,) * 8, "2x8": (0,) * 8 + (1,) * 8}
_CASES: dict[str, dict] = {"int4": {"comm_hook": "int4"}, "fp16": {"comm_hook": "fp16"}}
_CASES |= dict.fromkeys(["shard_gradients", "shard_gradients_bfloat16"], {"shard_gradients": True})
_WARM_UP, _STEPS = 33, 60


class _Weights(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in gpt2_shapes(_WIDTH))

    def forward(self) -> Tensor:
        return torch.stack([weight.sum() for weight in self.weights]).sum()


class _Nothing:
    """Stands for a stream, an event, a context, a kernel and whatever else would call the device or another host."""

    def __getattr__(self, name: str) -> "_Nothing":
        return self

    def __call__(self, *arguments: object, **keywords: object) -> "_Nothing":
        return self

    __getitem__ = __enter__ = __call__

    def __exit__(self, *arguments: object) -> None:
        return

    def elapsed_time(self, other: object) -> float:
        return 0.0


def _done(tensor: Tensor, **keywords: object) -> SimpleNamespace:
    """For torch's hook, since the future of a fake collective holds no tensor."""
    future: torch.futures.Future = torch.futures.Future()
    future.set_result([tensor])
    return SimpleNamespace(get_future=lambda: future)


def _pretend(stack: ExitStack, layout: tuple[int, ...]) -> None:
    """Replaces each name wherever the package has it. Set-up that needs real peers is skipped."""
    from accelerate.comm_hooks.features.quantization.kernels import triton_gpu, triton_scaling
    from accelerate.comm_hooks.features.sharded_optimizer import prepare, stepping  # noqa: F401
    from accelerate.comm_hooks.runtime.topology import Topology

    nothing = _Nothing()
    levels = [dist.new_group(list(ranks)) for ranks in (range(8), range(0, len(layout), 8))]
    names = {
        "has_streams": lambda device: True,
        "triton_for": lambda device: True,
        "shared_subgroups": lambda *arguments: levels,
        "require_agreement": lambda read, *arguments: read(),
        "DEVICE_JOB": 2**23 // _SHRINKAGE,
        "_DEVICE_CHUNK_BYTES": 2**26 // _SHRINKAGE,
        **{"_SIDE": 16, "FEWEST_VALUES": 16, "_FEWEST_ROWS": 2, "_GRANULE": 4},
        "MANY_TILES": 4,
        # Nothing arrives from other ranks, which must not move tensors to 16 bits.
        "_MAX_LOST_SHARES": (2,) * 4,
        **dict.fromkeys(["StateServer", "require_alike"], nothing),
        **dict.fromkeys(
            (name for name in (*vars(triton_gpu), *vars(triton_scaling)) if name.endswith("_kernel")), nothing
        ),
    }
    for module in [module for name, module in sys.modules.items() if name.startswith("accelerate.comm_hooks.")]:
        for name in names.keys() & vars(module).keys():
            stack.enter_context(patch.object(module, name, names[name]))
    device = SimpleNamespace(Stream=nothing, Event=nothing, current_stream=nothing, stream=nothing)
    for replacement in (
        (torch, "get_device_module", lambda _: device),
        (torch.cuda, "device", nothing),
        (torch.futures.Future, "__init__", lambda self, devices=None: torch._C.Future.__init__(self, [])),
        (sys.modules["torch.optim.sgd"], "sgd", nothing),
        (dist, "all_reduce", _done),
        (HOOKS["int4"].implementation(), "smallest_tensor", 100),
        (Tensor, "is_cpu", False),
        (Topology, "discover", lambda *arguments: Topology(layout)),
    ):
        stack.enter_context(patch.object(*replacement))


def _type_of(case: str) -> torch.dtype:
    return torch.bfloat16 if case.endswith("bfloat16") else torch.float32


def _milliseconds(layout: tuple[int, ...]) -> dict[str, float]:
    """The lower quartile over that of torch's `noop_hook`. No optimizer does any arithmetic. The cases take turns."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=len(layout))
    cap = 25 / _SHRINKAGE
    peers = ("no", "no_bfloat16", "torch_fp16")
    models = {name: DistributedDataParallel(_Weights().to(_type_of(name)), bucket_cap_mb=cap) for name in peers}
    runs = {name: (model, torch.optim.SGD(model.parameters())) for name, model in models.items()}
    for name, model in models.items():
        model.register_comm_hook(None, fp16_compress_hook if name == "torch_fp16" else noop_hook)
    times: dict[str, list[float]] = {name: [] for name in (*runs, *_CASES)}
    with ExitStack() as stack:
        accelerators = {n: Accelerator(cpu=True, comm_hook={**f, "bucket_cap_mb": cap}) for n, f in _CASES.items()}
        _pretend(stack, layout)
        for name, accelerator in accelerators.items():
            module = _Weights().to(_type_of(name))
            model, prepared = accelerator.prepare(module, torch.optim.SGD(module.parameters()))
            runs[name] = model, prepared.optimizer
        for _ in range(_WARM_UP + _STEPS):
            for name, (model, optimizer) in runs.items():
                loss = model()
                start = time.thread_time()
                loss.backward()
                optimizer.step()
                times[name].append(1000 * (time.thread_time() - start))
                model.zero_grad()
    typical = {name: quantiles(each[_WARM_UP:])[0] for name, each in times.items()}
    floors = {_type_of(name): typical.pop(name) for name in ("no", "no_bfloat16")}
    return {name: each - floors[_type_of(name)] for name, each in typical.items()}


def measure_host() -> dict:
    outputs = {
        name: subprocess.check_output([sys.executable, __file__, name], env={**os.environ, **_as_rank(len(layout))})
        for name, layout in _LAYOUTS.items()
    }
    return {name: json.loads(output.splitlines()[-1]) for name, output in outputs.items()}


def _as_rank(size: int) -> dict[str, str]:
    return {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


if __name__ == "__main__":
    print(json.dumps(_milliseconds(_LAYOUTS[sys.argv[1]])))
