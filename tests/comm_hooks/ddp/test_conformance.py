"""What every hook in the table must do. A new row inherits all of it."""

import copy
import math
import pickle
import re
from contextlib import nullcontext
from functools import cache

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized

from accelerate.comm_hooks.codecs.base import Codec
from accelerate.comm_hooks.config.table import HOOKS

from ..models import Awkward, Branching, Checkpointed, Tied
from ..ranks import LAYOUTS, bytes_written, count_of, counts_bytes, messages, on_ranks
from ..training import (
    ALL_HOOKS,
    ERROR,
    LOW_RANK,
    SHAPES,
    Dictated,
    accelerator_for,
    dictated,
    exchange,
    fields_for,
    flat,
    gradients_of,
    hook_state_of,
    loss_on_batch,
    mean_gradient,
    mlp,
    noise,
    own_gradients,
    prepared_mlp,
    relative_error,
    residual_of,
    the_same_everywhere,
    train,
    weights_of,
)


FEATURES = {
    "plain": {},
    "three_ranks": {"size": 3},
    "four_ranks": {"size": 4},
    "one_bucket": {"ddp": {"bucket_cap_mb": 25}},
    "default_buckets": {"ddp": {"bucket_cap_mb": None}},
    "default_buckets_static": {"ddp": {"bucket_cap_mb": None, "static_graph": True}},
    "bucket_view": {"ddp": {"gradient_as_bucket_view": True}},
    "static_graph": {"ddp": {"static_graph": True}},
    "no_sync": {"backwards": 3, "no_sync": True},
    "synced_accumulation": {"backwards": 2},
    "clipping": {"clip": 0.01},
    "tied": {"model": Tied},
    "sparse": {"model": lambda: Tied(sparse=True)},
    "awkward": {"model": Awkward},
    "unused": {"model": Branching, "ddp": {"find_unused_parameters": True}},
    "unused_view": {"model": Branching, "ddp": {"find_unused_parameters": True, "gradient_as_bucket_view": True}},
    "checkpointing": {"model": lambda: Checkpointed(False)},
    "reentrant_checkpointing": {"model": lambda: Checkpointed(True)},
    "bf16": {"dtype": torch.bfloat16, "rounding": 1e-2},
    "fp16": {"dtype": torch.float16, "rounding": 3e-3},
    "fp64": {"dtype": torch.float64},
    "autocast_backward": {"autocast": True, "rounding": 1e-2},
    "compiled": {"compile": True, "ddp": {"bucket_cap_mb": None}},
}


def gradients_under(name, fields):
    feature = FEATURES[name]
    accelerator, dtype = accelerator_for({**fields, **feature.get("ddp", {})}), feature.get("dtype", torch.float32)
    model = accelerator.prepare(feature.get("model", lambda: mlp(dtype))())
    if feature.get("compile"):
        torch._dynamo.reset()
        model = torch.compile(model, backend="eager")
    results = []
    for step in range(4):
        model.zero_grad()
        for left in reversed(range(feature.get("backwards", 1))):
            with accelerator.no_sync(model) if left and feature.get("no_sync") else nullcontext():
                with torch.autocast("cpu", enabled=feature.get("autocast", False)):
                    accelerator.backward(loss_on_batch(model, 10 * step + left, dtype))
        if "clip" in feature:
            accelerator.clip_grad_norm_(model.parameters(), feature["clip"])
        results.append(flat(gradients_of(model)))
    return torch.stack(results)


@cache
def under_plain_ddp(name, size):
    return on_ranks(gradients_under, name, fields_for("no"), size=size)[0]


def check_gradients(hook, name, size):
    bound = ERROR[hook] + FEATURES[name].get("rounding", 0)
    hooked = on_ranks(gradients_under, name, fields_for(hook, lossless=True, pinned=False), size=size)
    assert max(map(relative_error, the_same_everywhere(hooked), under_plain_ddp(name, count_of(size)))) < bound


def features_for(hook):
    """Hooks that are only a codec share all their other code, so neighbours in the table take turns."""
    return list(FEATURES)[ALL_HOOKS.index(hook) % 2 :: 2] if issubclass(HOOKS[hook].load(), Codec) else FEATURES


@parameterized.expand([(hook, name) for hook in ALL_HOOKS for name in features_for(hook)])
def test_gradients_match_plain_ddp(hook, name):
    check_gradients(hook, name, FEATURES[name].get("size", 2))


# Every feature meets two levels, and every hook each layout. All three at once would take minutes.
@parameterized.expand(
    [
        (ALL_HOOKS[row // 2 % len(ALL_HOOKS)], name, LAYOUTS[row % 2])
        for row, name in enumerate(name for name in FEATURES if "size" not in FEATURES[name])
    ]
    + [(hook, "plain", LAYOUTS[2]) for hook in ALL_HOOKS]
)
def test_gradients_match_plain_ddp_on_several_machines(hook, name, layout):
    check_gradients(hook, name, layout)


def learn(hook):
    accelerator, model, optimizer = prepared_mlp(fields_for(hook, pinned=False))
    losses = train(accelerator, model, optimizer, range(60))
    return weights_of(model), sum(losses[-5:]) / sum(losses[:5])


@parameterized.expand(ALL_HOOKS)
def test_a_model_learns(hook):
    weights, ratios = zip(*on_ranks(learn, hook))
    the_same_everywhere(weights)
    assert max(ratios) < 0.3


def claimed_ratio(hook):
    """What the hook's line in `--help` promises. At rank 2, two factors stand for a matrix of side 1,024."""
    if hook in LOW_RANK:
        return 1024 / 4
    claim = HOOKS["int4" if hook == "auto" else hook].help
    return 2 if claim.startswith("half the bytes") else int(re.match(r"(\d+)x fewer bytes", claim)[1])


def bytes_a_step(hook):
    """By the kernel's count and by the hook's own, in steps that sample no error."""
    accelerator = accelerator_for(fields_for(hook))
    model, gradients = accelerator.prepare(Dictated([torch.zeros(1024, 1024)])), [noise((1024, 1024), dist.get_rank())]
    for step in range(7):
        if step == 4:
            accelerator.comm_stats(reset=True)
            before = bytes_written()
        exchange(model, gradients)
    return (bytes_written() - before) / 3, accelerator.comm_stats()["bytes_sent"] / 3


@counts_bytes
@pytest.mark.parametrize("hook", ALL_HOOKS)
def test_a_hook_sends_no_more_than_it_claims(hook):
    for written, counted in on_ranks(bytes_a_step, hook):
        assert counted <= written < 1.01 * counted + 2000
        assert counted < 1.02 * 4 * 1024**2 / claimed_ratio(hook)


def run_with_scaler(hook, overflowing=None, growth_interval=1000):
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=growth_interval)
    accelerator, model, optimizer = dictated(fields_for(hook, find_unused_parameters=True), scaler=scaler)
    skipped = []
    for step in (0, 1, 2, *[99] * (overflowing is not None), 3, 4):
        gradients = own_gradients(step)
        if step == 99 and dist.get_rank() == 1:
            gradients[overflowing].view(-1)[3] = math.inf
        accelerator.backward(model(gradients))
        optimizer.step()
        optimizer.zero_grad()
        skipped += [step] * optimizer.step_was_skipped
    return weights_of(model), skipped


@cache
def without_an_overflow(hook, size):
    return on_ranks(run_with_scaler, hook, size=size)[0][0]


@parameterized.expand(
    # A matrix and a vector for each hook.
    [(hook, (row + kind) % len(SHAPES), 2) for row, hook in enumerate(ALL_HOOKS) for kind in (0, 1)]
    + [(hook, row % len(SHAPES), LAYOUTS[row % len(LAYOUTS)]) for row, hook in enumerate(ALL_HOOKS)]
)
def test_an_overflow_costs_that_step_alone(hook, index, size):
    weights, skipped = zip(*on_ranks(run_with_scaler, hook, index, size=size))
    assert skipped == ([99],) * count_of(size)
    assert relative_error(the_same_everywhere(weights), without_an_overflow(hook, size)) < 1e-5


@parameterized.expand(ALL_HOOKS)
def test_a_changing_loss_scale_changes_nothing(hook):
    assert relative_error(on_ranks(run_with_scaler, hook, None, 1)[0][0], without_an_overflow(hook, 2)) < 1e-5


def sparse_overflow(hook):
    accelerator, model = accelerator_for(fields_for(hook)), Tied(sparse=True)
    weight = model.embedding.weight
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    loss_on_batch(model, 0).backward()
    before = hook_state_of(optimizer)
    weight.register_hook(lambda gradient: gradient * (math.inf if dist.get_rank() else 1))
    loss_on_batch(model, 1).backward()
    after = hook_state_of(optimizer)
    assert not weight.grad.to_dense().isfinite().all()
    the_same_everywhere([(state["steps"], state["residuals"]) for state in (before, after)])


@parameterized.expand(ALL_HOOKS)
def test_an_overflow_in_a_sparse_bucket_leaves_the_state_too(hook):
    on_ranks(sparse_overflow, hook)


def zero_steps(hook, rank):
    options = {"matrix_approximation_rank": rank} if hook in LOW_RANK else {}
    _, model, optimizer = dictated(fields_for(hook, options=options))
    zeros = [torch.zeros(shape) for shape in SHAPES]
    assert not flat(exchange(model, zeros)).any()
    exchange(model, own_gradients(0))
    before = residual_of(optimizer)
    assert not flat(exchange(model, zeros)).any()
    assert torch.equal(residual_of(optimizer), before)
    for weight, output in zip(model.parameters(), exchange(model, [torch.ones(shape) * 50 for shape in SHAPES])):
        assert relative_error(output, torch.full_like(weight, 50)) < max(ERROR[hook], 0.1)


@parameterized.expand([(hook, 1) for hook in ALL_HOOKS] + [(hook, 2) for hook in LOW_RANK])
def test_a_zero_gradient_comes_out_zero_and_keeps_the_residual(hook, rank):
    on_ranks(zero_steps, hook, rank)


def two_models(hook, overflow):
    accelerator = accelerator_for(fields_for(hook))
    first, second = accelerator.prepare(*(Dictated([torch.zeros(shape) for shape in SHAPES]) for _ in range(2)))
    for step in range(3):
        first.zero_grad()
        second.zero_grad()
        (first(own_gradients(step)) + second(own_gradients(9)) * (math.inf if overflow else 1)).backward()
    return flat(gradients_of(first)), flat(gradients_of(second)).isfinite().all()


@parameterized.expand(ALL_HOOKS)
def test_models_in_one_backward_keep_their_own_state(hook):
    (calm, finite), (troubled, still_finite) = (on_ranks(two_models, hook, overflow)[0] for overflow in (False, True))
    assert finite and not still_finite and torch.equal(calm, troubled)


def uneven(hook):
    accelerator, model, optimizer = dictated(fields_for(hook, pinned=False))
    outputs = []
    with accelerator.join_uneven_inputs([model], even_batches=False):
        for step in range(5 if dist.get_rank() == 0 else 2):
            outputs.append(flat(exchange(model, own_gradients(step))))
    outputs.append(flat(exchange(model, own_gradients(5))))
    expected = sum(mean_gradient(step, range(1 if 2 <= step < 5 else dist.get_world_size())) for step in range(6))
    return outputs[-1], relative_error(sum(outputs) + residual_of(optimizer), expected)


@parameterized.expand([(hook, size) for hook in ALL_HOOKS for size in (2, LAYOUTS[0])])
def test_ranks_join_with_state_in_step(hook, size):
    last, errors = zip(*on_ranks(uneven, hook, size=size))
    the_same_everywhere(last)
    assert errors[0] < ERROR[hook]


def train_copies(hook):
    accelerator, model, optimizer = prepared_mlp(fields_for(hook))
    train(accelerator, model, optimizer, range(2))
    copy.deepcopy(optimizer)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(weights_of(duplicate), weights_of(model))
        with messages() as evaluating, torch.no_grad():
            loss_on_batch(duplicate, 0)
        with messages() as training:
            for step in range(2):
                loss_on_batch(duplicate, step).backward()
        assert not evaluating and len(training) == 1 and f"without the {hook}" in training[0]
    with messages() as said:
        train(accelerator, model, optimizer, range(2))
    assert not said


@parameterized.expand(ALL_HOOKS)
def test_a_copy_works_and_warns_if_trained(hook):
    on_ranks(train_copies, hook)
