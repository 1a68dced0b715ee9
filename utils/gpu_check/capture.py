"""Captures a backward pass under each hook in a CUDA graph, and compares its replays with eager passes."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from accelerate.comm_hooks import attach


_HOOKS = ["fp16", "bf16", "int8", "int4", "int2", "int1"]
# DDP needs 11 before a capture. The next would be sampled.
_WARM_UP = 15


def _as_graph(backward: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        backward()
    return graph.replay


def _check(hook: str, device: torch.device, captures: bool) -> None:
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(64, 300), nn.Tanh(), nn.Linear(300, 64)).to(device))
    handle, optimizer = attach(model, hook), torch.optim.SGD(model.parameters(), 0.01)
    torch.manual_seed(dist.get_rank())
    inputs = torch.randn(32, 64, device=device)

    def backward() -> None:
        model(inputs).square().mean().backward()

    def gradients_after(action: Callable[[], None]) -> Tensor:
        optimizer.zero_grad(set_to_none=False)
        action()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])

    for _ in range(_WARM_UP):
        gradients_after(backward)
        optimizer.step()
    replay = _as_graph(backward) if captures else backward
    for _ in range(2):
        inputs.normal_()
        replayed, eager = gradients_after(replay), gradients_after(backward)
        assert (replayed - eager).norm() < 1e-3 * eager.norm(), f"a replay under {hook} gives other gradients"
    assert handle.stats()["compression_ratio"] > 1.5, f"{hook} did not run"
    handle.close()


def check_capture(backend: str, on_gpu: bool) -> dict:
    """Without NCCL it only runs the passes eagerly."""
    device, captures = torch.device("cuda" if on_gpu else "cpu"), backend == "nccl"
    with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():
        for hook in _HOOKS:
            _check(hook, device, captures)
    return {"hooks": _HOOKS, "captured": captures}
