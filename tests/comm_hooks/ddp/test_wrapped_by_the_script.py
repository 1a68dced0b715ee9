"""`prepare` hooks a DDP that the script made, and does not wrap it again."""

import os
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.comm_hooks import attach
from accelerate.utils import TorchDynamoPlugin, is_compiled_module

from ..ranks import messages, on_ranks
from ..training import (
    accelerator_for,
    flat,
    gradients_of,
    loss_on_batch,
    mlp,
    noise,
    relative_error,
    the_same_everywhere,
    train,
    weights_of,
)


def train_wrapped(hook, wrap, keywords):
    """Two steps of two batches each, on a module that is given bare, in DDP, or in DDP and compiled."""
    torch._dynamo.reset()
    if "dynamo_plugin" in keywords:
        keywords = {"dynamo_plugin": TorchDynamoPlugin(backend="eager", **keywords["dynamo_plugin"])}
    accelerator, module = accelerator_for(hook, gradient_accumulation_steps=2, **keywords), mlp()
    given = module if wrap == "bare" else DistributedDataParallel(module)
    if wrap == "compiled":
        given = torch.compile(given, backend="eager")
    model, optimizer = accelerator.prepare(given, torch.optim.SGD(module.parameters(), 0.1))
    assert sum(isinstance(part, DistributedDataParallel) for part in model.modules()) == 1
    assert sum(map(is_compiled_module, model.modules())) == (wrap == "compiled" or "dynamo_plugin" in keywords)
    for step in range(4):
        with accelerator.accumulate(model):
            train(accelerator, model, optimizer, [step])
    assert accelerator.unwrap_model(model, keep_fp32_wrapper=False, keep_torch_compile=False) is module
    assert module.forward.__func__ is type(module).forward
    if hook:
        stats = accelerator.comm_stats()
        assert stats["steps"] == 2 and stats["compression_ratio"] == pytest.approx(2, rel=0.05)
    return weights_of(module)


CASES = {
    "no hook": (None, "ddp", {}),
    "a hook": ("bf16", "ddp", {}),
    "compiled by the script": ("bf16", "compiled", {}),
    "compiled by prepare": ("bf16", "ddp", {"dynamo_plugin": {}}),
    "compiled by both": ("bf16", "compiled", {"dynamo_plugin": {}}),
    "mixed precision": ("fp16", "ddp", {"mixed_precision": "bf16"}),
    "mixed precision, compiled by the script": ("fp16", "compiled", {"mixed_precision": "bf16"}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_a_module_that_prepare_wraps(case):
    hook, wrap, keywords = CASES[case]
    expected = the_same_everywhere(on_ranks(train_wrapped, hook, "bare", keywords))
    assert torch.equal(the_same_everywhere(on_ranks(train_wrapped, hook, wrap, keywords)), expected)


def average_in_pairs():
    rank, groups = dist.get_rank(), [dist.new_group(pair) for pair in ([0, 2], [1, 3])]
    accelerator, exact = accelerator_for("bf16"), DistributedDataParallel(mlp(), process_group=groups[rank % 2])
    model = accelerator.prepare(DistributedDataParallel(mlp(), process_group=groups[rank % 2]))
    for each in (model, exact):
        loss_on_batch(each, 0).backward()
    assert 1e-4 < relative_error(flat(gradients_of(model)), flat(gradients_of(exact))) < 1e-2
    return flat(gradients_of(model))


def test_the_hook_averages_over_the_models_own_group():
    results = on_ranks(average_in_pairs, size=4)
    assert not torch.equal(the_same_everywhere(results[::2]), the_same_everywhere(results[1::2]))


def resume(folder):
    def prepared():
        accelerator, module = accelerator_for("bf16"), mlp()
        return accelerator, *accelerator.prepare(
            DistributedDataParallel(module), torch.optim.Adam(module.parameters())
        )

    train(*(first := prepared()), range(2))
    first[0].save_state(folder)
    first[0].wait_for_everyone()
    (second := prepared())[0].load_state(folder)
    for run in (first, second):
        train(*run, range(2, 4))
    return torch.equal(weights_of(first[1]), weights_of(second[1]))


def test_a_checkpoint_resumes_and_names_the_weights_as_stock_does(tmp_path):
    assert on_ranks(resume, str(tmp_path)) == [True, True]
    (file,) = tmp_path.glob("model*")
    assert set(load_file(file)) == {f"module.{name}" for name in mlp().state_dict()}


def prepare_with_own_hook(hook):
    calls, model = [], DistributedDataParallel(mlp())
    model.register_comm_hook(None, lambda state, bucket: calls.append(1) or allreduce_hook(state, bucket))
    try:
        loss_on_batch(accelerator_for(hook).prepare(model), 0).backward()
    except ValueError as error:
        return str(error)
    return len(calls)


def test_the_scripts_own_hook_is_kept_if_no_other_is_set():
    assert on_ranks(prepare_with_own_hook, None) == [1, 1]


def test_every_rank_refuses_a_second_hook():
    assert all("has a communication hook already" in error for error in on_ranks(prepare_with_own_hook, "bf16"))


def prepare_attached(hook):
    accelerator, model = accelerator_for(hook), DistributedDataParallel(torch.nn.Linear(64, 1, bias=False))
    attach(model, "bf16")
    accelerator.prepare(model)(noise((64,), 0)).sum().backward()
    stats = accelerator.comm_stats()
    return stats["steps"], stats["compression_ratio"], relative_error(model.module.weight.grad[0], noise((64,), 0))


@pytest.mark.parametrize("hook, least, most", [(None, 5e-4, 5e-3), ("fp16", 5e-5, 5e-4)], ids=["kept", "replaced"])
def test_an_attached_hook_is_counted_and_stays_unless_another_is_set(hook, least, most):
    for steps, ratio, error in on_ranks(prepare_attached, hook):
        assert steps == 1 and ratio > 1.5 and least < error < most


@dataclass
class WithMoreArguments(DistributedDataParallelKwargs):
    process_group: object = None
    bucket_cap_mb_list: object = None


def names_in_warnings(asked, wrapped_with, variable):
    if variable:
        os.environ["ACCELERATE_DDP_BUCKET_CAP_MB"] = variable
    if "process_group" in asked:
        asked = {**asked, "process_group": dist.group.WORLD}
    model = mlp() if wrapped_with is None else DistributedDataParallel(mlp(), **wrapped_with)
    with messages() as said:
        Accelerator(cpu=True, kwargs_handlers=[WithMoreArguments(comm_hook="bf16", **asked)]).prepare(model)
    return sorted(line.split("`")[1] for line in said if "wrapped already" in line)


ARGUMENTS = {"broadcast_buffers": False, "bucket_cap_mb": 0.3, "find_unused_parameters": True, "static_graph": True}
WARNINGS = {
    "nothing asked": ({}, ARGUMENTS, None, []),
    "the same arguments": (ARGUMENTS, ARGUMENTS, None, []),
    "other arguments": (ARGUMENTS, {}, None, sorted(ARGUMENTS)),
    "the same size from a flag": ({}, {"bucket_cap_mb": 0.3}, "0.3", []),
    "another size from a flag": ({}, {}, "0.3", ["bucket_cap_mb"]),
    "the same group": ({"process_group": True}, {}, None, []),
    "wrapped by prepare": (ARGUMENTS, None, None, []),
    "wrapped by prepare, with a flag and a list of sizes": ({"bucket_cap_mb_list": [1, 2]}, None, "0.3", []),
}


@pytest.mark.parametrize("case", WARNINGS)
def test_arguments_that_come_too_late_are_named(case):
    *given, expected = WARNINGS[case]
    assert on_ranks(names_in_warnings, *given) == [expected, []]
