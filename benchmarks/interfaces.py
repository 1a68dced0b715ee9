"""Times each feature through each interface that users call, on models that nothing has been tuned to."""

import contextlib
import gc
import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import median

import torch
import torch.distributed as dist
from cluster import make_accelerator, run_ranks
from memory import EAGER_MALLOC, peak_resident_bytes
from network import Hosts
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from accelerate.comm_hooks import all_reduce, attach
from accelerate.comm_hooks.features.bench.link import largest, seconds_of


_CPU = torch.device("cpu")
# With no setting, the fork runs stock's code.
SETTINGS: dict[str, dict] = {
    "stock": {},
    "fp16": {"comm_hook": "fp16"},
    "int4": {"comm_hook": "int4"},
    "auto": {"comm_hook": "auto", "comm_state_option": "pin=int8"},
    "power_sgd": {"comm_hook": "power_sgd", "comm_state_option": "start_powerSGD_iter=0,matrix_approximation_rank=4"},
    "shard_gradients": {"shard_gradients": True},
    "sync_every": {"comm_hook": "int4", "sync_every": 4, "comm_state_option": "start_localSGD_iter=0"},
    "comm_report": {"comm_report": True},
}


class _Residual(nn.Sequential):
    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs + super().forward(inputs)).relu()


def _resnet() -> tuple[nn.Module, Tensor]:
    """Four stages of two residual blocks, as in ResNet-18."""

    def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))

    layers: list[nn.Module] = []
    for inputs, width in zip((3, 64, 128, 256), (64, 128, 256, 512)):
        layers.append(convolution(inputs, width, stride=2))
        layers += [_Residual(convolution(width, width), nn.ReLU(), convolution(width, width)) for _ in range(2)]
    return nn.Sequential(*layers), torch.randn(8, 3, 32, 32)


def _small_tensors() -> tuple[nn.Module, Tensor]:
    """5,000 tensors, of 32 and of 1,024 values."""
    return nn.Sequential(*(_Residual(nn.Linear(32, 32), nn.Softsign()) for _ in range(2500))), torch.randn(4, 32)


def _embedding() -> tuple[nn.Module, Tensor]:
    """A table of 64 MiB, and a small head."""
    return nn.Sequential(nn.Embedding(2**17, 128), nn.Linear(128, 8)), torch.randint(2**17, (4096,))


MODELS = {"resnet": _resnet, "small_tensors": _small_tensors, "embedding": _embedding}


def _milliseconds(call: Callable[[], object]) -> float:
    return 1000 * largest([seconds_of(call, _CPU)], _CPU)[0]


def _build(model_name: str) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    model, batch = MODELS[model_name]()
    return model, batch.roll(dist.get_rank(), -1)


def _time_setting(model_name: str, fields: dict, folder: str) -> dict[str, float]:
    (module, batch), accelerator, prepared = _build(model_name), make_accelerator(fields), []
    optimizer = torch.optim.AdamW(module.parameters(), 1e-5, fused=True)
    times = {"prepare": _milliseconds(lambda: prepared.extend(accelerator.prepare(module, optimizer)))}
    (model, optimizer), steps, clips = prepared, [], []
    for _ in range(7):
        backward = _milliseconds(lambda: accelerator.backward(model(batch).square().mean()))
        clips.append(_milliseconds(lambda: accelerator.clip_grad_norm_(model.parameters(), 1.0)))
        steps.append(backward + _milliseconds(lambda: (optimizer.step(), optimizer.zero_grad())))
    # Steps 1, 2 and 4 also sample the error and compare the ranks' weights.
    times |= {"first step": steps[0], "step": median(steps[4:]), "clip_grad_norm_": median(clips[4:])}
    times["save_state"] = _milliseconds(lambda: accelerator.save_state(folder))
    times["load_state"] = _milliseconds(lambda: accelerator.load_state(folder))
    if fields:
        times["comm_stats"] = _milliseconds(accelerator.comm_stats)
    accelerator.free_memory()
    return times


def _time_without_accelerator(model_name: str) -> dict[str, dict[str, float]]:
    """`attach` beside the wrapping in DDP that it follows, and `all_reduce` beside torch's on one flat tensor."""
    module, wrapped = _build(model_name)[0], []
    gradients = [torch.randn_like(parameter) for parameter in module.parameters()]

    def by_torch() -> None:
        dist.all_reduce(flat := torch.cat([each.view(-1) for each in gradients]))
        torch.split_with_sizes_copy(
            flat, [each.numel() for each in gradients], out=[each.view(-1) for each in gradients]
        )

    return {
        "stock": {
            "attach": _milliseconds(lambda: wrapped.append(DistributedDataParallel(module))),
            "all_reduce": median(_milliseconds(by_torch) for _ in range(3)),
        },
        "int4": {
            "attach": _milliseconds(lambda: attach(wrapped[0], "int4")),
            "all_reduce": median(_milliseconds(lambda: all_reduce(gradients, "int4")) for _ in range(3)),
        },
    }


def time_interfaces(model_name: str, folder: str, settings: list[str]) -> dict[str, dict[str, float]]:
    """Milliseconds by setting and interface. A small model goes first, so that no row pays for imports or numba."""
    with contextlib.redirect_stdout(io.StringIO()):
        make_accelerator(SETTINGS["int4"]).prepare(nn.Linear(1, 1))
        results = {}
        for name in settings:
            gc.collect()
            results[name] = _time_setting(model_name, SETTINGS[name], folder)
        for name, times in _time_without_accelerator(model_name).items():
            results.setdefault(name, {}).update(times)
    return results


def copies_of_one_row(fields: dict) -> float:
    """The largest rank's peak memory in training a tensor of 256 MiB in a single row, in copies of that tensor."""
    with contextlib.redirect_stdout(io.StringIO()):
        make_accelerator(SETTINGS["int4"]).prepare(nn.Linear(1, 1))
        before, accelerator = peak_resident_bytes(), make_accelerator(fields)
        module = nn.Linear(2**26, 1, bias=False)
        model, optimizer = accelerator.prepare(module, torch.optim.AdamW(module.parameters(), fused=True))
        for _ in range(3):
            accelerator.backward(model(torch.ones(1).expand(1, 2**26)).sum())
            optimizer.step()
            optimizer.zero_grad()
    return largest([(peak_resident_bytes() - before) / 2**28], _CPU)[0]


def _time_comm_bench(model_name: str) -> dict[str, float]:
    """Seconds of `comm-bench` with `int4` on this file as a script, and of the script's 20 steps under `launch`."""
    seconds = {}
    for command in (["launch"], ["comm-bench", "--hooks", "int4", "--steps", "5"]):
        start, flags = time.perf_counter(), ["--cpu", "--num_processes", "2", __file__, model_name]
        cli = [sys.executable, "-m", "accelerate.commands.accelerate_cli"]
        subprocess.run([*cli, *command, *flags], check=True, stdout=subprocess.DEVNULL)
        seconds[command[0]] = time.perf_counter() - start
    return seconds


def measure_interfaces(hosts: Hosts) -> dict:
    hosts.shape(None)
    with tempfile.TemporaryDirectory() as folder:
        times = {name: run_ranks(hosts, time_interfaces, name, folder, list(SETTINGS)) for name in MODELS}
    return {"milliseconds": times, "comm_bench_seconds": {name: _time_comm_bench(name) for name in MODELS}}


def measure_one_row(hosts: Hosts) -> dict:
    hosts.shape(None)
    cases = {name: fields for name, fields in SETTINGS.items() if name not in ("auto", "comm_report")}
    cases["batched_power_sgd"] = {**SETTINGS["power_sgd"], "comm_hook": "batched_power_sgd"}
    cases["weights=int4"] = {**SETTINGS["int4"], "shard_gradients": True, "comm_state_option": "weights=int4"}
    return {name: run_ranks(hosts, copies_of_one_row, each, environment=EAGER_MALLOC) for name, each in cases.items()}


def _train(model_name: str) -> None:
    accelerator = make_accelerator({})
    module, batch = _build(model_name)
    model, optimizer = accelerator.prepare(module, torch.optim.AdamW(module.parameters(), 1e-5, fused=True))
    for _ in range(20):
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    _train(sys.argv[1])
