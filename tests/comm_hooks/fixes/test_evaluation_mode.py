"""A model that was prepared for evaluation trains as one that was not."""

import contextlib
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import TorchDynamoPlugin, is_compiled_module
from accelerate.utils.dataclasses import FP8BackendType
from accelerate.utils.operations import ConvertOutputsToFp32

from ..ranks import on_ranks


COMPILATIONS = {
    "eager": {"backend": "no"},
    "compiled": {"backend": "eager"},
    "regional": {"backend": "eager", "use_regional_compilation": True},
}
# Each step is given what the one before returned. "bare" goes back to the module, and "other" to a new Accelerator.
ORDERS = [
    "evaluate train",
    "evaluate bare train",
    "evaluate evaluate train",
    "evaluate bare evaluate train",
    "train evaluate train",
    "train bare evaluate train",
    "evaluate other train",
    "evaluate other bare evaluate train",
    "train other bare evaluate train",
]
# As on stock, whose checkpoints number the models by that list.
LISTED_TWICE = ["train evaluate train", "train bare evaluate train"]


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), nn.Linear(4, 1)

    def forward(self, inputs):
        for block in self.blocks:
            inputs = block(inputs)
        return self.head(inputs)


def accelerator_for(compilation, **keywords):
    return Accelerator(cpu=True, dynamo_plugin=TorchDynamoPlugin(**COMPILATIONS[compilation]), **keywords)


def autocasts(model):
    count = 0
    for forward in (module.forward for module in model.modules() if not is_compiled_module(module)):
        while forward := getattr(forward, "__wrapped__", None):
            count += isinstance(forward, ConvertOutputsToFp32)
    return count


def runs_compiled(model):
    torch._dynamo.reset()
    counters.clear()
    with torch.no_grad():
        model(torch.ones(4))
    return counters["stats"]["unique_graphs"] > 0


def follow(order, compilation):
    """What the last step made of the model, and its gradient."""
    torch.manual_seed(0)
    accelerator = accelerator_for(compilation, mixed_precision="bf16")
    model = bare = Blocks()
    for step in order.split():
        if step == "bare":
            model = bare
        elif step == "other":
            accelerator = accelerator_for(compilation, mixed_precision="bf16")
        elif step == "evaluate":
            model = accelerator.prepare_model(model, evaluation_mode=True)
        else:
            model = accelerator.prepare(model)
    assert autocasts(model) == 1 and len(accelerator._models) == 1 + (order in LISTED_TWICE), order
    parts = [(name, type(part).__name__, part._compiled_call_impl is None) for name, part in model.named_modules()]
    accelerator.backward(model(torch.full((4,), 1.0 + accelerator.process_index)).sum())
    restored = accelerator.unwrap_model(model, keep_fp32_wrapper=False, keep_torch_compile=False)
    assert restored is bare and bare.forward.__func__ is Blocks.forward, order
    return parts, bare.head.weight.grad.tolist()


def follow_each(compilation):
    outcomes = {}
    for order in ["train", *ORDERS]:
        torch._dynamo.reset()
        outcomes[order] = follow(order, compilation)
    return outcomes


@pytest.mark.parametrize("compilation", COMPILATIONS)
def test_each_order_gives_the_model_that_training_alone_gives(compilation):
    first, second = on_ranks(follow_each, compilation)
    assert [kind for _, kind, _ in first["train"][0]].count("DistributedDataParallel") == 1
    assert first == second == dict.fromkeys(first, first["train"])


@pytest.mark.parametrize("compilation", ["compiled", "regional"])
@pytest.mark.parametrize("order", ["evaluate train", "evaluate bare train"])
def test_one_process_compiles_once_too(order, compilation):
    try:
        assert follow(order, compilation) == follow("train", compilation)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def evaluate(compilation):
    accelerator = accelerator_for(compilation)
    models = [Blocks(), nn.Sequential(nn.Linear(4, 4), nn.Tanh())]
    assert [accelerator.prepare_model(model, evaluation_mode=True) for model in models] == models
    assert accelerator._models == models
    return [runs_compiled(model) for model in models]


@pytest.mark.parametrize("compilation", COMPILATIONS)
def test_evaluation_compiles_if_asked_and_returns_the_model_itself(compilation):
    assert on_ranks(evaluate, compilation) == [[compilation != "eager"] * 2] * 2


def prepare_sharded_model():
    accelerator, model = accelerator_for("compiled"), nn.Linear(4, 4, bias=False)
    model.weight = nn.Parameter(distribute_tensor(model.weight, dist.init_device_mesh("cpu", (2,)), [Shard(0)]))
    evaluated = accelerator.prepare_model(model, evaluation_mode=True)
    return is_compiled_module(evaluated), accelerator.prepare(evaluated) is evaluated, len(accelerator._models)


def test_a_model_that_has_distributed_itself_is_not_wrapped_later():
    assert on_ranks(prepare_sharded_model) == [(True, True, 2)] * 2


def with_state_restored(function, *arguments):
    """FSDP leaves its name in the `PartialState`, which the ranks keep for other tests."""
    try:
        return function(*arguments)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        PartialState(cpu=True)


def shard_after_evaluation():
    accelerator = accelerator_for("compiled", fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
    model = accelerator.prepare_model(bare := Blocks(), evaluation_mode=True)
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    assert accelerator._models == [model] and is_compiled_module(model) and bare._compiled_call_impl is None
    return isinstance(bare.head.weight, DTensor)


def test_fsdp2_shards_a_model_that_was_compiled_for_evaluation():
    assert on_ranks(with_state_restored, shard_after_evaluation) == [True, True]


def count_fp8_autocasts(is_delayed):
    """Transformer Engine needs a GPU, so a stand-in counts how often its autocast is entered."""
    accelerator, engine = accelerator_for("eager"), mock.MagicMock()
    engine.fp8_autocast.return_value = contextlib.nullcontext()
    engine.check_mxfp8_support.return_value = (False, "")
    accelerator.delayed_fp8_autocast = is_delayed
    names = [f"transformer_engine{name}" for name in ("", ".common", ".common.recipe", ".pytorch", ".pytorch.fp8")]
    sys.modules.update(dict.fromkeys(names, engine))
    try:
        with (
            mock.patch("accelerate.utils.transformer_engine.is_transformer_engine_available", return_value=True),
            mock.patch.object(Accelerator, "fp8_backend", FP8BackendType.TE),
        ):
            model = accelerator.prepare_model(Blocks(), evaluation_mode=True)
            model = accelerator.prepare_model(accelerator.prepare_model(model, evaluation_mode=True))
    finally:
        for name in names:
            del sys.modules[name]
    model(torch.ones(4))
    return isinstance(model, DistributedDataParallel), engine.fp8_autocast.call_count


@pytest.mark.parametrize("is_delayed", [False, True])
def test_fp8_autocast_is_applied_once(is_delayed):
    assert on_ranks(count_fp8_autocasts, is_delayed) == [(True, 1)] * 2


class Regression(Blocks):
    def forward(self, inputs, labels):
        return {"loss": (super().forward(inputs)[:, 0] - labels).square().mean()}


def run_trainer(order, arguments, folder):
    """The weights at the start and after each training."""
    from transformers import Trainer, TrainingArguments

    def weights():
        tensors = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
        return torch.cat([tensor.flatten() for tensor in tensors]).tolist()

    torch._dynamo.reset()
    torch.manual_seed(0)
    model, rows = Regression(), [{"inputs": row, "labels": row.sum()} for row in torch.randn(32, 4)]
    arguments = TrainingArguments(
        folder, use_cpu=True, max_steps=2, learning_rate=0.1, save_strategy="no", report_to=[], **arguments
    )
    trainer, history = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows), [weights()]
    for step in order.split():
        getattr(trainer, step)()
        if step == "train":
            history.append(weights())
    return history, isinstance(model.head.weight, DTensor)


COMPILED = {"torch_compile": True, "torch_compile_backend": "eager"}
TRAINERS = {
    "evaluating first": ("evaluate evaluate train", {"bf16": True}),
    "compiled": ("evaluate train", COMPILED),
    # The second training forgets the model, so its evaluation prepares the module that is inside DDP.
    "compiled, evaluating between": ("train train evaluate train", COMPILED),
    "compiled under FSDP2": ("evaluate train", {**COMPILED, "fsdp": True, "fsdp_config": {"version": 2}}),
}


@pytest.mark.parametrize("case", TRAINERS)
def test_the_ranks_of_a_trainer_train_one_model(case, tmp_path):
    pytest.importorskip("transformers")
    (first, is_sharded), (second, _) = on_ranks(with_state_restored, run_trainer, *TRAINERS[case], str(tmp_path))
    assert first == second and all(before != after for before, after in zip(first, first[1:]))
    assert is_sharded == ("FSDP2" in case)
