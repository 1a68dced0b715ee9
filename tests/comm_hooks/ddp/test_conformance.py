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

from accelerate.comm_hooks.config.table import HOOKS

from ..models import Awkward, Branching, Checkpointed, Tied
from ..ranks import TWO_BY_TWO, bytes_written, count_of, counts_bytes, messages, on_ranks
from ..training import (
    ALL_HOOKS,
    DISTINCT_HOOKS,
    ERROR,
    SHAPES,
    Dictated,
    accelerator_for,
    assert_hook_ran,
    dictated,
    exchange,
    fields_for,
    flat,
    gradients_of,
    hook_state_of,
    loss_on_batch,
    mean_gradient,
    mlp,
    names_accelerate,
    noise,
    own_gradients,
    prepared_mlp,
    relative_error,
    residual_of,
    the_same_everywhere,
    train,
    weights_of,
)
from ..traits import traits_of
from .checks import zero_steps


CASES = {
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


STEPS = 4


def gradients_under(name, fields):
    """Each step's gradients, and the hook's statistics."""
    case = CASES[name]
    accelerator, dtype = accelerator_for({**fields, **case.get("ddp", {})}), case.get("dtype", torch.float32)
    model = accelerator.prepare(case.get("model", lambda: mlp(dtype))())
    if case.get("compile"):
        torch._dynamo.reset()
        model = torch.compile(model, backend="eager")
    results = []
    for step in range(STEPS):
        model.zero_grad()
        for left in reversed(range(case.get("backwards", 1))):
            with accelerator.no_sync(model) if left and case.get("no_sync") else nullcontext():
                with torch.autocast("cpu", enabled=case.get("autocast", False)):
                    accelerator.backward(loss_on_batch(model, 10 * step + left, dtype))
        if "clip" in case:
            accelerator.clip_grad_norm_(model.parameters(), case["clip"])
        results.append(flat(gradients_of(model)))
    with messages():
        return torch.stack(results), accelerator.comm_stats()


@cache
def under_plain_ddp(name, size):
    return on_ranks(gradients_under, name, fields_for("no"), size=size)[0][0]


def check_gradients(hook, name, size):
    case, traits = CASES[name], traits_of(hook)
    hooked, stats = zip(*on_ranks(gradients_under, name, fields_for(hook, lossless=True, pinned=False), size=size))
    ours, plain = the_same_everywhere(hooked), under_plain_ddp(name, count_of(size))
    error = max(map(relative_error, ours, plain))
    # A coarse hook's bound would admit an average at half its scale. Rounding errors point every way, so they hardly
    # move the projection on the true gradient.
    scale = (ours * plain).sum() / plain.square().sum()
    assert abs(scale - 1) < ERROR[hook] / 8 + 0.01
    # Sending zeros would give an error of 1.
    assert error < ERROR[hook] + case.get("rounding", 0) < 1
    exchanges = STEPS * (1 if case.get("no_sync") else case.get("backwards", 1))
    assert all(each["steps"] == exchanges and each["bytes_sent"] > 0 for each in stats)
    # A cast can send 16-bit gradients unchanged, and a hook that is not pinned may choose to.
    if not (traits.lossless or traits.pin or "rounding" in case):
        assert error > ERROR[hook] / 20


@parameterized.expand([(hook, name) for hook in ALL_HOOKS for name in traits_of(hook).ddp_cases or CASES])
def test_gradients_match_plain_ddp(hook, name):
    check_gradients(hook, name, CASES[name].get("size", 2))


@parameterized.expand([(hook, *case) for hook in ALL_HOOKS for case in traits_of(hook).machine_cases])
def test_gradients_match_plain_ddp_on_several_machines(hook, name, layout):
    check_gradients(hook, name, layout)


def learn(hook):
    accelerator, model, optimizer = prepared_mlp(fields_for(hook, pinned=False))
    losses, stats = train(accelerator, model, optimizer, range(60)), accelerator.comm_stats()
    assert stats["steps"] == 60 and 0 < stats["bytes_sent"] < stats["bytes_plain_ddp"], stats
    return weights_of(model), sum(losses[-5:]) / sum(losses[:5])


@parameterized.expand(ALL_HOOKS)
def test_a_model_learns(hook):
    weights, ratios = zip(*on_ranks(learn, hook))
    the_same_everywhere(weights)
    assert max(ratios) < 0.3


def claimed_ratio(hook):
    """What the hook's line in `--help` promises."""
    return traits_of(hook).fewer_bytes or int(re.match(r"(\d+)x fewer bytes", HOOKS[hook].help)[1])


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
def test_a_hook_sends_what_it_claims(hook):
    for written, counted in on_ranks(bytes_a_step, hook):
        assert counted <= written < 1.01 * counted + 2000
        assert 0.98 < 4 * 1024**2 / counted / claimed_ratio(hook) < 1.15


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
    assert_hook_ran(accelerator, 5 + (overflowing is not None))
    return weights_of(model), skipped


@cache
def without_an_overflow(hook, size):
    return on_ranks(run_with_scaler, hook, size=size)[0][0]


# Indices into `SHAPES`.
MATRIX, SHORT_VECTOR, LAST_MATRIX, LONG_VECTOR = range(4)


@parameterized.expand(
    [(hook, index, 2) for hook in ALL_HOOKS for index in (MATRIX, LONG_VECTOR)]
    + [(hook, *case) for hook in DISTINCT_HOOKS for case in [(SHORT_VECTOR, 2), (LAST_MATRIX, TWO_BY_TWO)]]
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
    assert_hook_ran(accelerator, 2)
    assert not weight.grad.to_dense().isfinite().all()
    the_same_everywhere([(state["steps"], state["residuals"]) for state in (before, after)])


@parameterized.expand(DISTINCT_HOOKS)
def test_an_overflow_in_a_sparse_bucket_leaves_the_state_too(hook):
    on_ranks(sparse_overflow, hook)


@parameterized.expand(ALL_HOOKS)
def test_a_zero_gradient_comes_out_zero_and_keeps_the_residual(hook):
    on_ranks(zero_steps, hook)


def two_models(hook, overflow):
    accelerator = accelerator_for(fields_for(hook))
    first, second = accelerator.prepare(*(Dictated([torch.zeros(shape) for shape in SHAPES]) for _ in range(2)))
    for step in range(3):
        first.zero_grad()
        second.zero_grad()
        (first(own_gradients(step)) + second(own_gradients(9)) * (math.inf if overflow else 1)).backward()
    assert_hook_ran(accelerator, 3, first)
    assert accelerator.comm_stats(second)["steps"] == 3
    return flat(gradients_of(first)), flat(gradients_of(second)).isfinite().all()


@parameterized.expand(DISTINCT_HOOKS)
def test_models_in_one_backward_keep_their_own_state(hook):
    (calm, finite), (troubled, still_finite) = (on_ranks(two_models, hook, overflow)[0] for overflow in (False, True))
    assert finite and not still_finite and torch.equal(calm, troubled)


def uneven(hook):
    accelerator, model, optimizer = dictated(fields_for(hook, pinned=False))
    sent = []
    with accelerator.join_uneven_inputs([model], even_batches=False):
        for step in range(5 if dist.get_rank() == 0 else 2):
            sent.append(flat(exchange(model, own_gradients(step))))
    sent.append(flat(exchange(model, own_gradients(5))))
    stats = accelerator.comm_stats()
    assert stats["steps"] == 6 and stats["bytes_sent"] > 0, stats
    expected = sum(mean_gradient(step, range(1 if 2 <= step < 5 else dist.get_world_size())) for step in range(6))
    return sent[-1], relative_error(sum(sent) + residual_of(optimizer), expected)


@parameterized.expand([(hook, 2) for hook in ALL_HOOKS] + [(hook, TWO_BY_TWO) for hook in DISTINCT_HOOKS])
def test_ranks_join_with_state_in_step(hook, size):
    last, errors = zip(*on_ranks(uneven, hook, size=size))
    the_same_everywhere(last)
    assert errors[0] < ERROR[hook]


def train_copies(hook):
    accelerator, model, optimizer = prepared_mlp(fields_for(hook))
    train(accelerator, model, optimizer, range(2))
    copy.deepcopy(optimizer)
    pickled, plain = pickle.dumps(model), torch.nn.parallel.DistributedDataParallel(mlp())
    assert not names_accelerate(pickled)
    plain.load_state_dict(model.state_dict())
    with messages() as said:
        loss_on_batch(plain, 2).backward()
        for duplicate in (copy.deepcopy(model), pickle.loads(pickled)):
            loss_on_batch(duplicate, 2).backward()
            assert torch.equal(flat(gradients_of(duplicate)), flat(gradients_of(plain)))
        train(accelerator, model, optimizer, range(2))
    assert not said, said
    assert_hook_ran(accelerator, 4)


@parameterized.expand(DISTINCT_HOOKS)
def test_a_copy_trains_as_plain_ddp_and_the_original_keeps_its_hook(hook):
    on_ranks(train_copies, hook)
