"""What each hook does to the held-out loss, on three workloads and real ranks."""

import contextlib
import io
import sys
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
from cluster import make_accelerator, run_ranks
from network import Hosts
from torch import nn

from accelerate import PartialState
from accelerate.comm_hooks.bench.workload import ByteGPT
from accelerate.utils import patch_environment


HOOKS = ("no", "fp16", "int8", "int4", "int2", "power_sgd")
SEEDS = (0, 1, 2)
MANY_SEEDS = 15
SLOW_LINK_MBIT = 100
PRETRAINED = "distilbert/distilgpt2"
_QUANTIZED = ("no", "int8", "int4", "int2")
_LOW_RANK = "matrix_approximation_rank=4,start_powerSGD_iter=10"


def _fields(hook: str) -> dict[str, Any]:
    return {"comm_hook": hook, "comm_state_option": _LOW_RANK if hook == "power_sgd" else None}


def _own_batches(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(1000 * seed + dist.get_rank())


def train_gpt(hook: str, seed: int, steps: int = 600) -> dict[str, Any]:
    from corpus import byte_windows

    train, held_out = byte_windows(65)
    accelerator, generator = make_accelerator(_fields(hook)), _own_batches(seed)
    torch.manual_seed(seed)
    module = ByteGPT(width=128, layers=3, context=64)
    optimizer = torch.optim.AdamW(module.parameters(), lr=2e-3, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 30, 1 - step / steps))
    model, optimizer = accelerator.prepare(module, optimizer)
    curve, seconds = [], 0.0
    for step in range(1, steps + 1):
        start = time.perf_counter()
        accelerator.backward(
            model(train[torch.randint(len(train), (16 // dist.get_world_size(),), generator=generator)])
        )
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        seconds += time.perf_counter() - start
        if step == steps or (seed == SEEDS[0] and step % 50 == 0):
            with torch.no_grad():
                own = module(held_out[dist.get_rank() :: dist.get_world_size()])
            curve.append((seconds, accelerator.reduce(own, "mean").item()))
    return {"loss": curve[-1][1], "curve": curve}


def train_convnet(hook: str, seed: int, steps: int = 300) -> dict[str, Any]:
    from sklearn.datasets import load_digits

    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16, torch.tensor(digits)
    accelerator, generator = make_accelerator(_fields(hook)), _own_batches(seed)
    torch.manual_seed(seed)
    features = [nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    module = nn.Sequential(*features, nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    model, optimizer = accelerator.prepare(module, optimizer)
    cut = 1200
    for _ in range(steps):
        batch = torch.randint(cut, (32,), generator=generator)
        accelerator.backward(nn.functional.cross_entropy(model(images[batch]), labels[batch], label_smoothing=0.1))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    with torch.no_grad():
        logits = module(images[cut:])
    accuracy = (logits.argmax(1) == labels[cut:]).float().mean().item()
    return {"loss": nn.functional.cross_entropy(logits, labels[cut:]).item(), "accuracy": accuracy}


def fine_tune(hook: str, seed: int, steps: int = 40) -> dict[str, Any]:
    import transformers
    from corpus import read_text, split_tokens

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokens = transformers.AutoTokenizer.from_pretrained(PRETRAINED)(" ".join(read_text().decode().split()))[
        "input_ids"
    ]
    windows = split_tokens(torch.tensor(tokens), 64)
    train, held_out = ([{"input_ids": row, "labels": row} for row in rows] for rows in (windows[0][::64], windows[1]))
    variables = {f"accelerate_ddp_{name}": value for name, value in _fields(hook).items() if value}
    with tempfile.TemporaryDirectory() as folder, patch_environment(**variables):
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=steps,
            per_device_train_batch_size=2,
            learning_rate=1e-4,
            seed=seed,
            save_strategy="no",
            disable_tqdm=True,
            ddp_find_unused_parameters=False,
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)
        trainer = transformers.Trainer(model, arguments, train_dataset=train, eval_dataset=held_out[:64])
        trainer.train()
        assert trainer.accelerator.num_processes == 2
        assert hook == "no" or trainer.accelerator.comm_stats()["steps"] == steps
        return {"loss": trainer.evaluate()["eval_loss"]}


def train_each_hook(workload: str, seed: int) -> dict[str, Any]:
    results = {}
    train, _, hooks = _WORKLOADS[workload]
    for hook in hooks:
        with contextlib.redirect_stdout(io.StringIO()):
            results[hook] = train(hook, seed)
        PartialState().print(f"{workload}, seed {seed}, {hook}: {results[hook]['loss']:.4f}", file=sys.stderr)
    return results


# Each with its ranks and hooks. Beyond two ranks, the INT hooks round a second time.
_WORKLOADS: dict[str, Any] = {
    "gpt": (train_gpt, 2, HOOKS),
    "gpt_4_ranks": (train_gpt, 4, _QUANTIZED),
    "convnet": (train_convnet, 2, HOOKS),
    "distilgpt2": (fine_tune, 2, HOOKS),
}


def measure_curves(hosts: Hosts) -> dict[str, Any]:
    hosts.shape(SLOW_LINK_MBIT)
    return {hook: run["curve"] for hook, run in run_ranks(hosts, train_each_hook, "gpt", SEEDS[0]).items()}


def convnet_losses() -> dict[str, list[float]]:
    with contextlib.redirect_stdout(io.StringIO()):
        return {hook: [train_convnet(hook, seed)["loss"] for seed in range(MANY_SEEDS)] for hook in _QUANTIZED}


def measure_seeds(hosts: Hosts) -> dict[str, Any]:
    """The convnet's seeds scatter by more than its targets, so a mean of 3 says little."""
    hosts.shape(None)
    return run_ranks(hosts, convnet_losses)


def measure_loss(hosts: Hosts) -> dict[str, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # The ranks' namespaces reach no hub.
    AutoTokenizer.from_pretrained(PRETRAINED)
    AutoModelForCausalLM.from_pretrained(PRETRAINED)
    hosts.shape(None)
    results = {}
    for workload, (_, ranks, hooks) in _WORKLOADS.items():
        runs = [run_ranks(hosts, train_each_hook, workload, seed, ranks=ranks) for seed in SEEDS]
        measures = [name for name in ("loss", "accuracy") if name in runs[0]["no"]]
        results[workload] = {hook: {name: [run[hook][name] for run in runs] for name in measures} for hook in hooks}
    return results
