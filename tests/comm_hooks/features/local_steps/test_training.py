"""What replicas compute and send."""

import copy
import math
import os
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch import nn

from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.comm_hooks.averaging.bucket import ParameterSpec
from accelerate.comm_hooks.features.local_steps.fragments import cut_into_fragments

from ...models import Awkward, Branching, Checkpointed, Tied
from ...ranks import THREE_BY_TWO, TWO_BY_TWO, UNEQUAL, on_new_ranks, on_ranks
from ...training import Dictated, flat, loss_on_batch, mlp, noise, relative_error, train, weights_of
from .replicas import assert_has_learned_from_all, distinct, local, loss_on_own_outputs, prepared, versions_of


def fragment_numbers(parameters, count):
    """For each value of the parameters, the fragment that sends it, or -1."""
    copies = [torch.full_like(parameter, -1) for parameter in parameters]
    specs = [ParameterSpec(index, each, ()) for index, each in enumerate(copies)]
    for number, chunks in enumerate(cut_into_fragments(specs, count)):
        for piece in (piece for chunk in chunks for piece in chunk.pieces):
            piece.weights.add_(number + 1)
    return flat(copies).long()


@pytest.mark.parametrize("shapes", [[(9000, 64), (64, 64), (64,)], [(1, 600_000)], [(2, 3, 99_999)], [(40, 30)] * 500])
def test_fragments_are_equal_and_hold_each_value_once(shapes):
    sizes = fragment_numbers(list(map(torch.zeros, shapes)), 16).bincount()
    assert len(sizes) == 16 and sizes.max() < 1.1 * sizes.min()


def by_hand(replicas, steps, period, start, decay):
    """The recipe, for all replicas in one process. Returns how far the shared weights have moved."""
    models = [mlp() for _ in replicas]
    optimizers = [torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-5) for model in models]
    everyone, before, numbers = sum(replicas, []), weights_of(models[0]), fragment_numbers(mlp().parameters(), period)
    shared, velocity, gain, pairs = before, torch.zeros_like(before), 0, torch.zeros(2, len(before))
    for step in range(steps):
        own, is_due = list(map(weights_of, models)), (numbers == step % period) & (step >= start)
        change = sum(len(ranks) * weights for ranks, weights in zip(replicas, own)) / len(everyone) - shared
        limit, pairs = len(replicas) / 2 * change.abs(), torch.where(is_due, torch.stack([change, velocity]), pairs)
        push = (gain * decay * velocity).clamp(-limit, limit)
        if (step + 1) % period == 0:
            steadiness = torch.cosine_similarity(*pairs, dim=0) if pairs[1].any() else torch.ones(())
            gain = len(replicas) / 4 * (5 * (steadiness - 0.1)).clamp(0, 1)
        shared, velocity = shared + is_due * (change + push), torch.where(is_due, decay * velocity + change, velocity)
        for ranks, model, optimizer, weights in zip(replicas, models, optimizers, own):
            for rank in (ranks := everyone if step < start else ranks):
                inputs = noise((16, 24), step, rank)
                ((model(inputs) - inputs.flip(1)).square().mean() / len(ranks)).backward()
            optimizer.step()
            optimizer.zero_grad()
            corrected = weights_of(model) + is_due * (shared - weights)
            nn.utils.vector_to_parameters(corrected.float(), model.parameters())
        shared = weights_of(models[0]) if step < start else shared
    return shared - before


def trained(fields, steps):
    adam = lambda parameters, lr: torch.optim.AdamW(parameters, lr, eps=1e-5)  # noqa: E731
    accelerator, model, optimizer = prepared(fields, optimizer_class=adam)
    before = weights_of(model)
    for step in range(steps):
        train(accelerator, model, optimizer, [step])
        assert versions_of(model) == 1
    return weights_of(model) - before, accelerator.comm_stats()


@parameterized.expand(
    [
        ("ranks", local("no"), 2, [[0], [1]], (0, 2e-3)),
        ("plain_averaging", local("no", outer_momentum=0), 2, [[0], [1]], (0, 1e-4)),
        ("machines", local("no"), TWO_BY_TWO, [[0, 1], [2, 3]], (0, 2e-3)),
        ("unequal", local("no", outer_momentum=0.5), UNEQUAL, [[0, 2], [1]], (0, 2e-3)),
        ("flat", local("no", within_node="flat"), TWO_BY_TWO, [[0], [1], [2], [3]], (0, 2e-3)),
        ("ddp_first", local("no", start_localSGD_iter=3), TWO_BY_TWO, [[0, 1], [2, 3]], (0, 2e-3)),
        ("int8", local("int8"), THREE_BY_TWO, [[0, 5], [1, 4], [2, 3]], (2e-3, 0.03)),
        ("int4", local("int4"), 2, [[0], [1]], (0.02, 0.25)),
        ("fp16", local("fp16"), 3, [[0], [1], [2]], (1e-5, 2e-3)),
    ]
)
def test_the_shared_weights_follow_the_recipe(_, fields, size, replicas, bounds):
    """The bounds without a hook allow for the momentum's 8 bits of precision."""
    options = fields["comm_state_option"]
    start, decay = options["start_localSGD_iter"], options.get("outer_momentum", 0.7)
    moved, stats = on_ranks(trained, fields, start + 14, size=size)[0]
    assert stats["steps"] == start + 14 and stats["local_step_share"] == 14 / (start + 14)
    assert bounds[0] <= relative_error(moved, by_hand(replicas, start + 14, 4, start, decay)) < bounds[1]


def movement_while_no_optimizer_steps():
    """How far the shared weights move in each of three periods of backward passes that no step follows."""
    accelerator, model, optimizer = prepared(local())
    train(accelerator, model, optimizer, range(6))
    weights = [weights_of(model)]
    for step in range(12):
        accelerator.backward(loss_on_batch(model, step))
        optimizer.zero_grad()
        weights.append(weights_of(model))
    return torch.stack(weights[::4]).diff(dim=0).norm(dim=1)


def test_a_pending_change_is_sent_once_even_if_no_optimizer_steps():
    first, *later = on_ranks(movement_while_no_optimizer_steps)[0]
    assert first > 0.1 and max(later) < 1e-4 * first


def bytes_of_each_step():
    module = nn.Sequential(nn.Linear(24, 8000), nn.Linear(8000, 24))
    accelerator, model, optimizer = prepared(local(period=8), module, rate=1e-4)
    sent = [0]
    for step in range(24):
        train(accelerator, model, optimizer, [step])
        sent.append((stats := accelerator.comm_stats())["bytes_between_nodes"])
    return torch.tensor(sent).diff(), stats


def test_every_step_sends_its_share_of_the_bytes():
    sent, stats = on_ranks(bytes_of_each_step, size="ab")[0]
    assert 50 < stats["compression_ratio_between_nodes"] < 64 and sent.max() < 1.5 * sent.min()
    assert 0.05 < stats["relative_error"] < 0.25 and stats["wait_seconds"] > 0


def with_buffers(model, arguments):
    accelerator, model, optimizer = prepared(
        {**local(), **arguments}, nn.Sequential(nn.BatchNorm1d(24), model()), torch.optim.SGD
    )
    before, versions = weights_of(model), []
    for step in range(8):
        train(accelerator, model, optimizer, [step])
        versions.append((versions_of(model), distinct(flat(model.buffers()))))
    return versions, (weights_of(model) != before).double().mean()


@pytest.mark.parametrize(
    "model, arguments",
    [
        (mlp, {"gradient_as_bucket_view": True}),
        (Branching, {"find_unused_parameters": True}),
        (mlp, {"static_graph": True}),
        (Awkward, {}),
        (partial(Tied, sparse=True), {}),
        (partial(Checkpointed, reentrant=True), {}),
    ],
    ids=["bucket_views", "unused", "static_graph", "awkward", "sparse", "checkpointed"],
)
def test_hard_models_keep_one_set_of_weights_and_share_their_buffers_once_a_period(model, arguments):
    versions, moved = on_ranks(with_buffers, model, arguments, size=TWO_BY_TWO)[0]
    assert versions == [(1, 4), (1, 4), (1, 4), (1, 1)] * 2 and moved > 0.2


def in_bfloat16():
    accelerator, model, optimizer = prepared(local(), mlp(torch.bfloat16), rate=0.02)
    for step in range(60):
        before = weights_of(model)
        loss_on_own_outputs(lambda inputs: model(inputs.bfloat16()), step).backward()
        optimizer.step()
        optimizer.zero_grad()
        is_due = fragment_numbers(model.parameters(), 4) == step % 4
        assert torch.equal(weights_of(model)[~is_due], before[~is_due])
    assert_has_learned_from_all(model.float())


def test_the_shared_bits_come_back_exactly_in_bfloat16():
    on_ranks(in_bfloat16)


def with_an_overflow():
    scaler = torch.amp.GradScaler("cpu", init_scale=16.0)
    accelerator, model, optimizer = prepared(local(), scaler=scaler, gradient_accumulation_steps=2)
    skipped = 0
    for batch in range(16):
        with accelerator.accumulate(model):
            accelerator.backward(loss_on_batch(model, batch) * (math.inf if (batch, dist.get_rank()) == (7, 3) else 1))
            optimizer.step()
            assert versions_of(model) == 1 and weights_of(model).isfinite().all()
            optimizer.zero_grad()
        skipped += accelerator.sync_gradients and optimizer.step_was_skipped
    return skipped, accelerator.comm_stats()["steps"]


def test_accumulation_and_a_step_that_one_replica_skips():
    assert on_ranks(with_an_overflow, size=TWO_BY_TWO) == [(0, 8), (0, 8), (1, 8), (1, 8)]


def after_diverging():
    accelerator, model, optimizer = prepared(local(), optimizer_class=torch.optim.SGD)
    saved = copy.deepcopy(model.state_dict())
    for step in range(5):
        accelerator.backward(loss_on_batch(model, step) * (math.inf if dist.get_rank() else 1))
        optimizer.step()
        optimizer.zero_grad()
    assert not any(parameter.isfinite().all() for parameter in model.parameters())
    model.load_state_dict(saved)
    train(accelerator, model, optimizer, range(8))
    return versions_of(model), bool(weights_of(model).isfinite().all())


def test_a_replica_that_diverges_shows_on_all_ranks_and_the_run_goes_on_from_saved_weights():
    assert on_ranks(after_diverging) == [(1, True)] * 2


def with_an_infinite_weight(dtype):
    module = Dictated([torch.tensor([-math.inf, 1, 2], dtype=dtype)])
    accelerator, model, optimizer = prepared(local(period=2, outer_momentum=0), module, torch.optim.SGD, rate=1)
    for _ in range(5):
        model([torch.tensor([0.0, 1, 2 * dist.get_rank()])]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return module.weights[0].tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["fused", "torch_operations"])
def test_a_weight_of_minus_infinity_stays(dtype):
    """The last exchange is in the fourth step, and carries three updates."""
    assert on_ranks(with_an_infinite_weight, dtype) == [[-math.inf, 1 - 3, 2 - 3]] * 2


def resting_weights(hook):
    module = nn.Sequential(nn.Linear(24, 90), nn.Linear(90, 90).requires_grad_(False), nn.Linear(90, 24))
    accelerator, model, optimizer = prepared(local(hook, period=2), module, torch.optim.SGD)
    mask, before = torch.rand(90, 24, generator=torch.Generator().manual_seed(0)) < 0.5, copy.deepcopy(module)
    module[0].weight.register_hook(lambda gradient: gradient * mask)
    train(accelerator, model, optimizer, range(8))
    moved = module[0].weight != before[0].weight
    assert torch.equal(module[1].weight, before[1].weight) and moved.any() and not (moved & ~mask).any()
    optimizer.param_groups[0]["lr"] = 0
    train(accelerator, model, optimizer, range(2))
    settled = weights_of(model)
    train(accelerator, model, optimizer, range(4))
    assert torch.equal(weights_of(model), settled)


@pytest.mark.parametrize("hook", ["int4", "int1"])
def test_frozen_and_masked_weights_keep_their_bits_and_so_do_all_at_a_rate_of_zero(hook):
    on_ranks(resting_weights, hook)


def beside_a_dead_replica():
    Accelerator(cpu=True, kwargs_handlers=[InitProcessGroupKwargs(backend="gloo", timeout=timedelta(seconds=20))])
    accelerator, model, optimizer = prepared(local())
    train(accelerator, model, optimizer, range(6))
    shared = weights_of(model)
    if dist.get_rank():
        os._exit(1)
    with pytest.raises(RuntimeError):
        train(accelerator, model, optimizer, range(1))
    return torch.equal(flat(model.state_dict().values()), shared)


def test_a_dead_replica_makes_the_others_raise_and_leaves_them_the_shared_weights_to_save():
    assert on_new_ranks(beside_a_dead_replica, awaited=[0])[0] == (0, True)
