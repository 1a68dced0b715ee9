"""The sharded optimizer against the plain one."""

import math
from contextlib import nullcontext
from functools import cache

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer

from accelerate.comm_hooks.config.table import HOOKS

from ...models import Awkward, Tied
from ...ranks import LAYOUTS, count_of, messages, on_new_ranks, on_ranks
from ...training import (
    ALL_HOOKS,
    ERROR,
    accelerator_for,
    fields_for,
    flat,
    loss_on_batch,
    mlp,
    relative_error,
    the_same_everywhere,
    train,
    weights_of,
)
from .building import OTHERS, SCATTERED, UNUSED, WAYS, WHOLE, build, fields_of, own_values, shares_held


FEATURES = {
    "plain": {},
    "no_sync": {"syncs": [False, False, True]},
    "synced_accumulation": {"syncs": [True, True, True]},
    "mixed_accumulation": {"syncs": [True, False, True]},
    "accumulation_in_views": {"syncs": [True, True], "ddp": {"gradient_as_bucket_view": True}},
    "kept_gradients": {"set_to_none": False},
    "clip_norm": {"norm": 2},
    "clip_max_norm": {"norm": math.inf},
    "clip_1_norm": {"norm": 1, "model": Awkward},
    "clip_value": {"value": 0.003},
    "scaler": {"scaler": True},
    "scaler_and_clip": {"scaler": True, "norm": 2},
    "unused": UNUSED,
    "unused_accumulation": {**UNUSED, "syncs": [True] * 4},
    "tied": {"model": Tied},
    "awkward": {"model": Awkward},
    "static_graph": {"ddp": {"static_graph": True}},
    "optimizer_first": {"order": "optimizer_first"},
    "model_first": {"order": "model_first"},
    "late_group": {"late_group": True},
}


def run(way, name, feature_name, fields=None):
    feature = FEATURES[feature_name]
    accelerator, model, optimizer, scheduler = build(way, name, feature, fields)
    start, norms = weights_of(model), [0.0]
    with messages() as said:
        for step in range(5):
            if step == 2 and feature.get("late_group"):
                optimizer.add_param_group({"params": [p for p in model.parameters() if p.dim() <= 1]})
            for index, syncs in enumerate(feature.get("syncs", [True])):
                overflows = feature.get("scaler") and step == 2 and dist.get_rank() == 1
                spoil = overflows and next(model.parameters()).register_hook(
                    lambda g: g.index_fill(0, torch.tensor(0), math.inf)
                )
                with nullcontext() if syncs else accelerator.no_sync(model):
                    accelerator.backward(loss_on_batch(model, 10 * step + index))
                if spoil:
                    spoil.remove()
            if "norm" in feature:
                norms.append(
                    accelerator.clip_grad_norm_(model.parameters(), 0.01, feature["norm"]).nan_to_num(0, 0).item()
                )
            if "value" in feature:
                accelerator.clip_grad_value_(model.parameters(), feature["value"])
            optimizer.step()
            if not feature.get("late_group"):
                scheduler.step()
            if step == 4:
                state, gradients = shares_held(model, optimizer)
            optimizer.zero_grad(feature.get("set_to_none"))
    # A parameter of one value, or with gaps in its memory, is not cut. Nor is a complex gradient.
    share, slack = 1 / accelerator.num_processes, 0.1 if feature.get("model") is Awkward else 1e-6
    scatters = (
        way in SCATTERED
        and name != "Adafactor"
        and HOOKS[(fields or {}).get("comm_hook", "no")].supports_reduce_scatter
    )
    assert state == pytest.approx(1 if way == "plain" else share, abs=slack)
    assert gradients == pytest.approx(share if scatters else 1, abs=slack * scatters)
    assert not [line for line in said if "lr_scheduler" in line]
    return weights_of(model) - start, torch.tensor(norms)


@cache
def unsharded(name, feature, size):
    return on_ranks(run, "plain", name, feature, size=size)[0]


def check_equal(way, name, feature, size=2):
    moved, norms = the_same_everywhere(on_ranks(run, way, name, feature, size=size))
    expected, expected_norms = unsharded(name, feature, count_of(size))
    assert expected.norm() > 0 and relative_error(moved, expected) < 1e-3
    torch.testing.assert_close(norms, expected_norms, rtol=1e-4, atol=0)


@parameterized.expand(
    [
        ("zero", "sgd", 2),
        ("zero", "adamw", 4),
        ("overlapped", "adam", 4),
        ("overlapped", "fused", 3),
        ("shard_optimizer", "adam", 3),
        ("shard_optimizer", "adamw", 2),
        ("shard_optimizer", "fused", 4),
        ("shard_gradients", "sgd", 4),
        ("shard_gradients", "adam", 2),
        ("shard_gradients", "adamw", 3),
        ("shard_gradients", "fused", 2),
    ]
)
def test_optimizers_and_world_sizes(way, name, size):
    check_equal(way, name, "clip_norm", size)


@parameterized.expand(
    [
        (*case, layout)
        for case in [
            ("shard_gradients", "adamw", "scaler_and_clip"),
            ("shard_gradients", "sgd", "awkward"),
            ("shard_optimizer", "adam", "plain"),
            ("shard_gradients", "Adafactor", "plain"),
        ]
        for layout in LAYOUTS
    ]
)
def test_several_machines(way, name, feature, layout):
    check_equal(way, name, feature, layout)


@parameterized.expand(OTHERS)
def test_every_known_optimizer(name):
    check_equal("shard_gradients", name, "plain")


# Once prepared, a `ZeroRedundancyOptimizer` runs the code of the two fields.
@parameterized.expand(
    [(way, feature) for way in ("shard_optimizer", "shard_gradients") for feature in FEATURES]
    + [("zero", feature) for feature in ("scaler_and_clip", "optimizer_first", "late_group")]
    + [("overlapped", feature) for feature in ("no_sync", "optimizer_first", "model_first", "late_group")]
)
def test_features(way, feature):
    check_equal(way, "sgd", feature, size=3)


@parameterized.expand([(way, feature) for way in WAYS[1:] for feature in ("scaler", "scaler_and_clip", "unused")])
def test_features_when_fused(way, feature):
    check_equal(way, "fused", feature)


@parameterized.expand(
    [
        (hook, *case)
        for hook in ALL_HOOKS
        for case in [
            ("shard_optimizer", "plain"),
            ("overlapped", "scaler"),
            ("shard_gradients", "synced_accumulation"),
        ]
    ]
)
def test_every_hook_combines(hook, way, feature):
    moved, _ = the_same_everywhere(on_ranks(run, way, "sgd", feature, fields_for(hook, lossless=True, pinned=False)))
    assert relative_error(moved, unsharded("sgd", feature, 2)[0]) < ERROR[hook]


def sparse_weights(way):
    accelerator, model = accelerator_for(fields_of(way)), Tied(sparse=True)
    model, optimizer = accelerator.prepare(model, optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    for step in range(3):
        train(accelerator, model, optimizer, [step])
    return weights_of(model)


def test_sparse_gradients():
    assert relative_error(on_ranks(sparse_weights, "shard_gradients")[0], on_ranks(sparse_weights, "plain")[0]) < 1e-6


def after_backward(way):
    accelerator, model, _, _ = build(way)
    accelerator.backward(loss_on_batch(model, 0))
    return flat(own_values(parameter.grad) for parameter in model.parameters())


@parameterized.expand(WHOLE)
def test_gradients_stay_whole(way):
    the_same_everywhere([*on_ranks(after_backward, way), *on_ranks(after_backward, "plain")])


@parameterized.expand(SCATTERED)
def test_each_value_of_a_sharded_gradient_is_on_one_rank_and_nan_on_the_other(way):
    first, second = on_ranks(after_backward, way)
    assert torch.equal(first.isnan(), ~second.isnan())
    assert relative_error(first.fmax(second), on_ranks(after_backward, "plain")[0]) < 1e-6


def penalty_backward(way, first):
    accelerator, model, optimizer, _ = build(way, "sgd")
    terms = [lambda: loss_on_batch(model, 0), lambda: sum(p.abs().sum() for p in model.parameters()) / 100]
    for term in terms[::-1] if first else terms:
        accelerator.backward(term())
    with (
        nullcontext()
        if first or way != "shard_gradients"
        else pytest.raises(RuntimeError, match="did not synchronise")
    ):
        optimizer.step()
    return weights_of(model)


def test_an_unsynchronised_backward_counts_if_first_and_is_refused_if_last():
    torch.testing.assert_close(*(on_ranks(penalty_backward, way, True)[0] for way in ("shard_gradients", "plain")))
    on_ranks(penalty_backward, "shard_gradients", False)


def test_whole_gradients_take_an_unsynchronised_backward_last():
    torch.testing.assert_close(*(on_ranks(penalty_backward, way, False)[0] for way in ("shard_optimizer", "plain")))


def clip_between_micro_batches(way):
    accelerator, model, optimizer, _ = build(way, "sgd", UNUSED)
    for step in range(6):
        with nullcontext() if step % 2 else accelerator.no_sync(model):
            accelerator.backward(loss_on_batch(model, step))
        accelerator.clip_grad_norm_(model.parameters(), 0.05)
        if step % 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    return weights_of(model)


def test_clipping_before_the_exchange_is_local_as_under_plain_ddp():
    results = [on_ranks(clip_between_micro_batches, way)[0] for way in ("shard_gradients", "plain")]
    assert relative_error(*results) < 1e-6


def frozen_between_the_calls(fields):
    accelerator, model = accelerator_for({**fields, "find_unused_parameters": True}), mlp()
    model.register_parameter("ignored", nn.Parameter(torch.ones(3)))
    model._ddp_params_and_buffers_to_ignore = ["ignored"]
    model = accelerator.prepare(model)
    model.module[0].requires_grad_(False)
    train(accelerator, model, accelerator.prepare(optim.SGD(model.parameters(), lr=0.1)), range(3))
    return weights_of(model)


@parameterized.expand(["no", "fp16"])
def test_parameters_that_are_frozen_late_or_ignored(hook):
    results = [on_ranks(frozen_between_the_calls, f)[0] for f in ({"comm_hook": hook, "shard_gradients": True}, {})]
    assert relative_error(*results) < ERROR[hook]


def prepared_again():
    accelerator, model, optimizer, _ = build("overlapped")
    train(accelerator, model, optimizer, range(1))
    optimizer.consolidate_state_dict()
    accelerator.free_memory()
    model, optimizer = accelerator.prepare(accelerator.unwrap_model(model), optimizer)
    train(accelerator, model, optimizer, range(2))
    return accelerator.comm_stats(model)


def test_a_model_that_is_prepared_again_is_scattered_again():
    stats = on_ranks(prepared_again)[0]
    assert stats["steps"] == 2 and stats["compression_ratio"] > 0.9


def without_a_prepared_model():
    accelerator, model = accelerator_for({"shard_optimizer": True}), mlp()
    with messages() as said:
        train(accelerator, model, accelerator.prepare(optim.SGD(model.parameters())), range(1))
    return said


def test_sharding_nothing_warns():
    assert "has no effect" in on_ranks(without_a_prepared_model)[0][-1]


def shared_and_loose(sharded):
    """One parameter is in two optimizers, one in none, and one is outside the model."""
    accelerator, model = accelerator_for({"shard_gradients": sharded}), mlp()
    weights, loose = list(model.parameters()), nn.Parameter(torch.ones(30))
    optimizers = [
        optim.SGD([*weights[1:], loose], lr=0.1),
        optim.Adafactor(weights[2:3]),
        optim.SGD(weights[6:], lr=0.1),
    ]
    model, *optimizers = accelerator.prepare(model, *optimizers)
    for step in range(3):
        accelerator.backward(loss_on_batch(model, step) + loose.sum() * (1 + dist.get_rank()))
        for optimizer in optimizers:
            optimizer.step()
    return flat([*weights, weights[0].grad, loose])


def test_only_what_one_sharded_optimizer_claims_is_scattered():
    for sharded, plain in zip(on_ranks(shared_and_loose, True), on_ranks(shared_and_loose, False)):
        assert relative_error(sharded, plain) < 1e-6


class Normalised(optim.SGD):
    def step(self, closure=None):
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            parameter.data -= 0.1 * parameter.grad / parameter.grad.norm()


def unknown_optimizers():
    for optimizer_class, words in ((optim.LBFGS, "couples"), (Normalised, "does not know")):
        accelerator, model = accelerator_for({"shard_optimizer": True}), mlp()
        with pytest.raises(ValueError, match=words):
            accelerator.prepare(model, optimizer_class(model.parameters()))
    results = []
    for make in (Normalised, lambda parameters: ZeroRedundancyOptimizer(parameters, Normalised)):
        accelerator, model = accelerator_for({}), mlp()
        model, optimizer = accelerator.prepare(model, make(model.parameters()))
        train(accelerator, model, optimizer, range(3))
        results.append(weights_of(model))
    the_same_everywhere(results)


def test_an_unknown_optimizer_is_refused_or_given_whole_parameters():
    on_ranks(unknown_optimizers)


def join(way):
    accelerator, model, optimizer, _ = build(way, "sgd")
    train(accelerator, model, optimizer, range(2))
    with pytest.raises(ValueError, match="shard_gradients.*joined") if way in SCATTERED else nullcontext():
        with accelerator.join_uneven_inputs([model], even_batches=False):
            train(accelerator, model, optimizer, range(4 - 2 * dist.get_rank()))
    state = flat(values["momentum_buffer"] for values in optimizer.state_dict()["state"].values())
    weights = weights_of(model)
    train(accelerator, model, optimizer, range(2))
    return weights, state


@parameterized.expand(WHOLE)
def test_joining_works_with_whole_gradients(way):
    torch.testing.assert_close(the_same_everywhere(on_ranks(join, way)), on_ranks(join, "plain")[0])


@parameterized.expand(SCATTERED)
def test_joining_is_refused_with_sharded_gradients(way):
    on_ranks(join, way)


def join_around_the_accelerator():
    accelerator, model, optimizer, _ = build("shard_optimizer")
    with model.join():
        train(accelerator, model, optimizer, range(2 + dist.get_rank()))


def test_torchs_own_join_fails_on_every_rank_and_names_the_accelerators():
    (code, error), (other_code, _) = on_new_ranks(join_around_the_accelerator)
    assert code and other_code and "accelerator.join_uneven_inputs" in error


def step_compiled(way, prepared):
    torch._dynamo.reset()
    accelerator, model, optimizer, _ = build(way)
    step = torch.compile((optimizer if prepared else optimizer.optimizer).step, backend="eager")
    for number in range(3):
        accelerator.backward(loss_on_batch(model, number))
        optimizer.step() if way == "plain" else step()
        optimizer.zero_grad()
    return weights_of(model)


@parameterized.expand([("shard_optimizer", True), ("shard_optimizer", False), ("shard_gradients", True)])
def test_a_compiled_step_gives_the_plain_weights(way, prepared):
    weights = the_same_everywhere(on_ranks(step_compiled, way, prepared))
    torch.testing.assert_close(weights, on_ranks(step_compiled, "plain", prepared)[0])


def train_with_new_memory_for_the_weights(way):
    accelerator, model, optimizer, _ = build(way)
    for step in range(4):
        train(accelerator, model, optimizer, [step])
        for parameter in model.parameters():
            parameter.data = parameter.data * 0.9
    return weights_of(model)


@parameterized.expand(WAYS)
def test_a_step_follows_a_parameter_to_its_new_memory(way):
    weights = the_same_everywhere(on_ranks(train_with_new_memory_for_the_weights, way))
    torch.testing.assert_close(weights, on_ranks(train_with_new_memory_for_the_weights, "plain")[0])
