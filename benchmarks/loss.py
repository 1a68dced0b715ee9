"""What each hook does to the held-out loss, on five workloads and real ranks."""

import contextlib
import gc
import io
import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from statistics import mean, stdev
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from cluster import make_accelerator, run_ranks
from network import Hosts
from torch import nn

from accelerate import Accelerator, PartialState
from accelerate.comm_hooks.features.bench.workload import ByteGPT
from accelerate.utils import patch_environment


if TYPE_CHECKING:
    from transformers import Trainer


INT_HOOKS = ("int8", "int4", "int2", "int1")
HOOKS = ("no", "fp16", *INT_HOOKS, "power_sgd")
GPT_STEPS, LONGER_GPT_STEPS = 600, 750
SLOW_LINK_MBIT = 100
PRETRAINED = "distilbert/distilgpt2"
SHARDED_WEIGHTS = {
    f"{field}+{weights}": {field: True, "comm_hook": "int4", "comm_state_option": {"weights": weights}}
    for field, weights in (("shard_optimizer", "int8"), ("shard_gradients", "int4"))
}
_LOW_RANK = "matrix_approximation_rank=4,start_powerSGD_iter=10"


def _fields(name: str) -> dict:
    """`hook/value` sets the option `within_node`."""
    if name in SHARDED_WEIGHTS:
        return SHARDED_WEIGHTS[name]
    hook, _, within_node = name.partition("/")
    options = _LOW_RANK if hook == "power_sgd" else within_node and f"within_node={within_node}"
    return {"comm_hook": hook, "comm_state_option": options or None}


def _own_batches(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(1000 * seed + dist.get_rank())


def train_gpt(hook: str, seed: int, steps: int = GPT_STEPS, muon: bool = False) -> dict:
    return train_gpt_under(make_accelerator(_fields(hook)), seed, steps, muon)


def _optimizers(module: ByteGPT, muon: bool) -> list[torch.optim.Optimizer]:
    """Muon takes the weights of the blocks' linear layers, and leaves the rest to AdamW."""
    hidden = {layer.weight for layer in module.blocks.modules() if muon and isinstance(layer, nn.Linear)}
    adam = torch.optim.AdamW([p for p in module.parameters() if p not in hidden], lr=2e-3, fused=True)
    matrices = [p for p in module.parameters() if p in hidden]
    return [adam, torch.optim.Muon(matrices, lr=2e-3, adjust_lr_fn="match_rms_adamw")] if muon else [adam]


def train_gpt_under(accelerator: Accelerator, seed: int, steps: int = GPT_STEPS, muon: bool = False) -> dict:
    from corpus import byte_windows

    train, held_out = byte_windows(65)
    generator = _own_batches(seed)
    torch.manual_seed(seed)
    module = ByteGPT(width=128, layers=3, context=64)
    optimizers = _optimizers(module, muon)
    schedule = partial(
        torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: min((step + 1) / 30, 1 - step / steps)
    )
    schedulers = [schedule(optimizer) for optimizer in optimizers]
    model, *optimizers = accelerator.prepare(module, *optimizers)
    curve, seconds = [], 0.0
    for step in range(1, steps + 1):
        start = time.perf_counter()
        accelerator.backward(
            model(train[torch.randint(len(train), (16 // dist.get_world_size(),), generator=generator)])
        )
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, scheduler in zip(optimizers, schedulers):
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        seconds += time.perf_counter() - start
        if step == steps or (seed == 0 and step % 50 == 0):
            with torch.no_grad():
                own = module(held_out[dist.get_rank() :: dist.get_world_size()])
            curve.append((seconds, accelerator.reduce(own.float(), "mean").item()))
    return {"loss": curve[-1][1], "curve": curve}


@torch.no_grad()
def _score(classifier: nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, float]:
    logits = classifier(inputs)
    accuracy = (logits.argmax(1) == labels).float().mean().item()
    return {"loss": nn.functional.cross_entropy(logits, labels).item(), "accuracy": accuracy}


def train_convnet(hook: str, seed: int, steps: int = 300) -> dict:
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
    return _score(module, images[cut:], labels[cut:])


def train_on_table(hook: str, seed: int, steps: int = 400) -> dict:
    """The features are left unscaled: their means run from 0.004 to 880."""
    from sklearn.datasets import load_breast_cancer

    table, diagnoses = load_breast_cancer(return_X_y=True)
    order = torch.randperm(len(table), generator=torch.Generator().manual_seed(0))
    features, labels, cut = torch.tensor(table, dtype=torch.float32)[order], torch.tensor(diagnoses)[order], 400
    accelerator, generator = make_accelerator(_fields(hook)), _own_batches(seed)
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(30, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
    optimizer = torch.optim.Adam(module.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    model, optimizer = accelerator.prepare(module, optimizer)
    for _ in range(steps):
        batch = torch.randint(cut, (32,), generator=generator)
        accelerator.backward(nn.functional.cross_entropy(model(features[batch]), labels[batch]))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return _score(module, features[cut:], labels[cut:])


def download_pretrained() -> None:
    """The ranks' namespaces reach no hub."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoTokenizer.from_pretrained(PRETRAINED)
    AutoModelForCausalLM.from_pretrained(PRETRAINED)


def fine_tune(hook: str, seed: int, lora: bool = False) -> dict:
    return {"loss": fine_tune_under(_fields(hook), seed, 40, 2e-3 if lora else 1e-4, lora)}


def fine_tune_under(fields: dict, seed: int, steps: int, rate: float, lora: bool) -> float:
    with trainer_under(fields, seed, steps, rate, lora) as trainer:
        trainer.train()
        assert trainer.accelerator.num_processes == 2
        assert fields.get("comm_hook", "no") == "no" or trainer.accelerator.comm_stats()["steps"] == steps
        return trainer.evaluate()["eval_loss"]


@contextlib.contextmanager
def trainer_under(
    fields: dict, seed: int, steps: int, rate: float, lora: bool, **more_arguments: object
) -> Iterator["Trainer"]:
    """Gives a stock Trainer for distilgpt2. The settings reach it through variables, as they do from the launcher."""
    import peft
    import transformers
    from corpus import read_text, split_tokens

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokens = transformers.AutoTokenizer.from_pretrained(PRETRAINED)(" ".join(read_text().decode().split()))[
        "input_ids"
    ]
    windows = split_tokens(torch.tensor(tokens), 64)
    train, held_out = ([{"input_ids": row, "labels": row} for row in rows] for rows in (windows[0][::64], windows[1]))
    variables = {f"accelerate_ddp_{name}": value for name, value in fields.items() if value}
    with tempfile.TemporaryDirectory() as folder, patch_environment(**variables):
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=steps,
            per_device_train_batch_size=4 // dist.get_world_size(),
            learning_rate=rate,
            seed=seed,
            save_strategy="no",
            disable_tqdm=True,
            ddp_find_unused_parameters=False,
            **more_arguments,
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)
        if lora:
            torch.manual_seed(seed)
            adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear", fan_in_fan_out=True)
            model = peft.get_peft_model(model, adapters)
        yield transformers.Trainer(model, arguments, train_dataset=train, eval_dataset=held_out[:64])


class Workload(NamedTuple):
    train: Callable[[str, int], dict]
    hooks: tuple[str, ...]
    seeds: int
    ranks: int = 2
    nodes: int = 2


# Quick workloads get more seeds. Beyond two ranks, the INT hooks round a second time.
WORKLOADS = {
    "gpt": Workload(train_gpt, HOOKS, seeds=3),
    "gpt_4_ranks": Workload(train_gpt, ("no", *INT_HOOKS), seeds=3, ranks=4, nodes=1),
    "gpt_2_by_2": Workload(train_gpt, (*INT_HOOKS[1:], "int4/int8"), seeds=3, ranks=4),
    "gpt_longer": Workload(partial(train_gpt, steps=LONGER_GPT_STEPS), INT_HOOKS, seeds=1),
    "gpt_sharded": Workload(train_gpt, ("no", *SHARDED_WEIGHTS), seeds=3),
    "gpt_muon": Workload(partial(train_gpt, muon=True), ("no", *INT_HOOKS), seeds=2),
    "convnet": Workload(train_convnet, HOOKS, seeds=10),
    "table": Workload(train_on_table, HOOKS, seeds=20),
    "distilgpt2": Workload(fine_tune, HOOKS, seeds=3),
    "lora": Workload(partial(fine_tune, lora=True), ("no", *INT_HOOKS), seeds=2),
}


def train_each_hook(name: str, hooks: list[str], seeds: list[int]) -> dict[str, dict[str, list]]:
    """By hook and by figure, a value for each seed."""
    results: dict[str, dict[str, list]] = {}
    for seed, hook in product(seeds, hooks):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            figures = WORKLOADS[name].train(hook, seed)
        assert "from now on" not in printed.getvalue(), f"a healthy run lost its codec: {printed.getvalue()}"
        gc.collect()
        PartialState().print(f"{name}, seed {seed}, {hook}: {figures['loss']:.4f}", file=sys.stderr)
        for figure, value in figures.items():
            results.setdefault(hook, {}).setdefault(figure, []).append(value)
    return results


def measure_curves(hosts: Hosts) -> dict:
    hosts.shape(SLOW_LINK_MBIT)
    results = run_ranks(hosts, train_each_hook, "gpt", HOOKS, [0])
    return {hook: figures["curve"][0] for hook, figures in results.items()}


def measure_loss(name: str, hosts: Hosts) -> dict:
    if name in ("distilgpt2", "lora"):
        download_pretrained()
    hosts.shape(None)
    _, hooks, seeds, ranks, nodes = WORKLOADS[name]
    results = run_ranks(hosts, train_each_hook, name, hooks, list(range(seeds)), ranks=ranks, nodes=nodes)
    return {hook: {key: figures[key] for key in figures if key != "curve"} for hook, figures in results.items()}


def excess_loss(results: dict, hook: str, baseline: dict | None = None) -> tuple[float, float]:
    """The hook's loss over plain DDP's, or `baseline`'s, in percent, and its standard error. Seeds are paired."""
    plain = (baseline or results["no"])["loss"]
    excesses = [100 * (ours - theirs) / mean(plain) for ours, theirs in zip(results[hook]["loss"], plain)]
    return mean(excesses), stdev(excesses) / math.sqrt(len(excesses)) if len(excesses) > 1 else math.nan


def steps_to_plain_loss(results: dict, hook: str) -> float:
    """The length of schedule that ends at plain DDP's loss, on a line through the hook's loss at two lengths."""
    if hook == "no":
        return GPT_STEPS
    usual, longer = results["gpt"][hook]["loss"], results["gpt_longer"][hook]["loss"]
    gain_a_step = (mean(usual[: len(longer)]) - mean(longer)) / (LONGER_GPT_STEPS - GPT_STEPS)
    return GPT_STEPS + (mean(usual) - mean(results["gpt"]["no"]["loss"])) / gain_a_step
