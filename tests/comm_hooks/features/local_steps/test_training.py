"""What replicas compute, and when they are the same."""

import copy
import math
import time

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from accelerate.comm_hooks import attach

from ...models import Awkward, Branching, Tied
from ...ranks import THREE_BY_TWO, TWO_BY_TWO, UNEQUAL, count_of, on_ranks
from ...training import flat, loss_on_batch, mlp, noise, relative_error, the_same_everywhere, train, weights_of
from .replicas import distinct, local, prepared, versions_of


def by_hand(replicas, steps, period, start, decay):
    """The recipe, for all replicas in one process. Returns how far the average has moved."""
    models = [mlp() for _ in replicas]
    optimizers = [torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-5) for model in models]
    everyone, before = sum(replicas, []), weights_of(models[0])
    anchor, velocity, gain = before, torch.zeros_like(before), {2: 0.4, 3: 0.6, 4: 0.8}[len(replicas)]
    for step in range(1, steps + 1):
        for ranks, model, optimizer in zip(replicas, models, optimizers):
            for rank in (ranks := everyone if step <= start else ranks):
                inputs = noise((16, 24), step - 1, rank)
                ((model(inputs) - inputs.flip(1)).square().mean() / len(ranks)).backward()
            optimizer.step()
            optimizer.zero_grad()
        if step <= start:
            anchor = weights_of(models[0])
        elif (step - start) % period == 0:
            change = sum(len(r) * weights_of(model) for r, model in zip(replicas, models)) / len(everyone) - anchor
            push = (gain * decay * velocity).clamp(-change.abs(), change.abs())
            anchor, velocity = anchor + change + push, decay * velocity + change
            for model in models:
                nn.utils.vector_to_parameters(anchor.float(), model.parameters())
    return anchor - before


def trained(fields, steps):
    adam = lambda parameters, lr: torch.optim.AdamW(parameters, lr, eps=1e-5)  # noqa: E731
    accelerator, model, optimizer = prepared(fields, optimizer_class=adam)
    before, versions = weights_of(model), []
    for step in range(steps):
        train(accelerator, model, optimizer, [step])
        versions.append(versions_of(model))
    return weights_of(model) - before, versions, accelerator.comm_stats()


@parameterized.expand(
    [
        ("ranks", local("no"), 2, [[0], [1]], (0, 1e-3)),
        ("plain_averaging", local("no", outer_momentum=0), 2, [[0], [1]], (0, 1e-4)),
        ("machines", local("no"), TWO_BY_TWO, [[0, 1], [2, 3]], (0, 1e-3)),
        ("unequal", local("no", outer_momentum=0.5), UNEQUAL, [[0, 2], [1]], (0, 1e-3)),
        ("flat", local("no", within_node="flat"), TWO_BY_TWO, [[0], [1], [2], [3]], (0, 1e-3)),
        ("ddp_first", local("no", start_localSGD_iter=3), TWO_BY_TWO, [[0, 1], [2, 3]], (0, 1e-3)),
        ("int8", local("int8"), THREE_BY_TWO, [[0, 5], [1, 4], [2, 3]], (1e-3, 0.03)),
        ("int4", local("int4"), 2, [[0], [1]], (0.02, 0.25)),
        ("fp16", local("fp16"), 3, [[0], [1], [2]], (1e-5, 2e-3)),
    ]
)
def test_replicas_follow_the_recipe_and_have_the_same_bits_at_each_exchange(_, fields, size, replicas, bounds):
    """The bounds without a hook allow for the momentum's 8 bits of precision."""
    options = fields["comm_state_option"]
    start, decay = options.get("start_localSGD_iter", 0), options.get("outer_momentum", 0.7)
    moved, versions, stats = on_ranks(trained, fields, start + 12, size=size)[0]
    assert versions == [1] * start + ([len(replicas)] * 3 + [1]) * 3 and stats["steps"] == start + 12
    assert bounds[0] <= relative_error(moved, by_hand(replicas, start + 12, 4, start, decay)) < bounds[1]


def under_sgd(fields):
    accelerator, model, optimizer = prepared(fields, optimizer_class=torch.optim.SGD)
    before = weights_of(model)
    train(accelerator, model, optimizer, range(4))
    return weights_of(model) - before


def test_a_period_of_sgd_moves_as_far_as_under_ddp():
    assert 1e-4 < relative_error(on_ranks(under_sgd, local("no"))[0], on_ranks(under_sgd, {})[0]) < 0.05


def ratios():
    accelerator, model, optimizer = prepared(local(period=16), nn.Sequential(nn.Linear(24, 4000), nn.Linear(4000, 24)))
    train(accelerator, model, optimizer, range(16))
    whole = accelerator.comm_stats()
    train(accelerator, model, optimizer, range(5))
    return whole, accelerator.comm_stats()


def test_the_ratio_is_that_of_whole_periods():
    whole, later = on_ranks(ratios, size="ab")[0]
    assert 90 < whole["compression_ratio_between_nodes"] == later["compression_ratio_between_nodes"] < 128
    assert 0.05 < whole["relative_error"] < 0.25 and whole["wait_seconds"] > 0 and later["steps"] == 21


def with_one_machine_asleep(flag, model, arguments):
    """The second machine starts only once the first has taken all steps before the exchange."""
    module = nn.Sequential(nn.BatchNorm1d(24), model())
    accelerator, model, optimizer = prepared({**local(), **arguments}, module)
    deadline = time.monotonic() + 20
    while dist.get_rank() >= 2 and not flag.exists():
        assert time.monotonic() < deadline, "the first machine waits for the second"
        time.sleep(0.01)
    train(accelerator, model, optimizer, range(3))
    flag.touch()
    assert versions_of(model) == 2
    train(accelerator, model, optimizer, [3])
    return flat(model.state_dict().values())


@pytest.mark.parametrize(
    "model, arguments",
    [(mlp, {}), (Branching, {"find_unused_parameters": True}), (mlp, {"static_graph": True}), (Awkward, {})],
    ids=["buffers", "unused", "static_graph", "awkward"],
)
def test_nothing_crosses_between_machines_until_the_exchange(model, arguments, tmp_path):
    the_same_everywhere(on_ranks(with_one_machine_asleep, tmp_path / "flag", model, arguments, size=TWO_BY_TWO))


def with_sparse_gradients():
    accelerator, model, optimizer = prepared(local(), Tied(sparse=True), torch.optim.SGD)
    train(accelerator, model, optimizer, range(4))
    return versions_of(model)


@pytest.mark.parametrize("size", [2, TWO_BY_TWO])
def test_sparse_gradients(size):
    assert on_ranks(with_sparse_gradients, size=size) == [1] * count_of(size)


def with_an_overflow():
    scaler = torch.amp.GradScaler("cpu", init_scale=16.0)
    accelerator, model, optimizer = prepared(local(), scaler=scaler, gradient_accumulation_steps=2)
    skipped = []
    for batch in range(8):
        with accelerator.accumulate(model):
            accelerator.backward(
                loss_on_batch(model, batch) * (math.inf if batch == 7 and dist.get_rank() == 3 else 1)
            )
            optimizer.step()
            optimizer.zero_grad()
        skipped.append(optimizer.step_was_skipped)
    assert versions_of(model) == 1 and weights_of(model).isfinite().all()
    return sum(skipped)


def test_a_step_that_one_replica_skips_still_counts():
    assert on_ranks(with_an_overflow, size=TWO_BY_TWO) == [0, 0, 1, 1]


def without_a_scaler():
    accelerator, model, optimizer = prepared(local(period=2))
    for step in range(2):
        accelerator.backward(loss_on_batch(model, step) * (math.inf if dist.get_rank() else 1))
        optimizer.step()
    return not any(parameter.isfinite().all() for parameter in model.parameters())


def test_weights_that_are_not_finite_on_one_replica_are_so_on_all():
    assert on_ranks(without_a_scaler) == [True, True]


def with_two_optimizers():
    accelerator, model, first = prepared(
        local(period=2), optimizer_class=lambda each, lr: torch.optim.SGD([next(each)], lr)
    )
    second, versions = accelerator.prepare(torch.optim.Adam(list(model.parameters())[1:])), []
    for step in range(4):
        accelerator.backward(loss_on_batch(model, step))
        first.step()
        second.step()
        versions.append(versions_of(model))
    return versions


def test_two_optimizers_of_one_model_take_one_step():
    assert on_ranks(with_two_optimizers)[0] == [2, 1, 2, 1]


def after_an_edit(edit, when):
    """The error of an exchange beside the exact average, as a share of what the last steps have changed."""
    accelerator, model, optimizer = prepared(local(period=8))
    train(accelerator, model, optimizer, range(when))
    key = dist.get_rank() if edit == "each_its_own" else 0
    state = {name: noise(value.shape, key, value.numel()) for name, value in model.state_dict().items()}
    if edit == "through_data":
        for name, parameter in model.named_parameters():
            parameter.data.copy_(state[name])
    else:
        model.load_state_dict(state)
    train(accelerator, model, optimizer, range(2))
    exact, start = (accelerator.reduce(each, "mean") for each in (weights_of(model), flat(state.values())))
    accelerator.wait_for_everyone()
    assert versions_of(model) == 1
    return relative_error(weights_of(model) - start, exact - start)


@parameterized.expand([("load", 0, 0.02), ("load", 3, 0.02), ("through_data", 8, 0.02), ("each_its_own", 3, 0)])
def test_what_the_script_loads_is_not_rounded_as_if_it_were_learned(edit, when, least):
    assert least <= on_ranks(after_an_edit, edit, when)[0] < (0.25 if least else 1e-4)


def resting_weights(hook):
    module = nn.Sequential(nn.Linear(24, 90), nn.Linear(90, 90).requires_grad_(False), nn.Linear(90, 24))
    accelerator, model, optimizer = prepared(local(hook), module, torch.optim.SGD)
    mask, before = torch.rand(90, 24, generator=torch.Generator().manual_seed(0)) < 0.5, copy.deepcopy(module)
    module[0].weight.register_hook(lambda gradient: gradient * mask)
    train(accelerator, model, optimizer, range(8))
    moved = module[0].weight != before[0].weight
    return torch.equal(module[1].weight, before[1].weight) and moved.any() and not (moved & ~mask).any()


@pytest.mark.parametrize("hook", ["int4", "int1"])
def test_frozen_and_masked_weights_keep_their_bits(hook):
    assert all(on_ranks(resting_weights, hook))


def attached():
    model, versions = DistributedDataParallel(mlp()), []
    handle = attach(model, "int4", sync_every=3)
    for step in range(7):
        if step == 5:
            assert handle.stats()["compression_ratio"] > 10
            handle.close()
            assert versions_of(model) == 1
        loss_on_batch(model, step).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
        model.zero_grad()
        handle.step()
        versions.append(distinct(weights_of(copy.deepcopy(model))))
    return versions


def test_a_plain_loop_counts_its_own_steps_and_is_ddp_again_after_close():
    assert on_ranks(attached)[0] == [2, 2, 1, 2, 2, 1, 1]
