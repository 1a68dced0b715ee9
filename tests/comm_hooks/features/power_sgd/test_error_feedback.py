"""The residual holds what the hook still owes, whatever the loop does."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized

from ...ddp.checks import exchange_steps, zero_steps
from ...properties import BUCKETS, WIDE_TYPES, given, quick, st
from ...ranks import on_ranks
from ...training import (
    SHAPES,
    Dictated,
    accelerator_for,
    dictated,
    exchange,
    fields_for,
    flat,
    gradients_of,
    mean_gradient,
    noise,
    own_gradients,
    relative_error,
    residual_of,
    weights_of,
)
from .traits import LOW_RANK


def lost_share(hook, loop):
    """How much of the gradients that the loop used has neither arrived nor is owed, after its habit has shown."""
    _, model, optimizer = dictated(fields_for(hook))
    for step in range(14):
        if step == 10:
            expected, arrived = residual_of(optimizer), 0
        if loop == "gan":
            exchange(model, own_gradients(100 + step))
        model.zero_grad(set_to_none=step % 2 == 0)
        batches = [step, 50 + step] if loop == "accumulate" else [step]
        for batch in batches:
            model(own_gradients(batch)).backward()
        if step >= 10:
            expected = expected + sum(map(mean_gradient, batches))
            arrived += flat(gradients_of(model))
        if loop == "scale":
            torch._foreach_mul_([parameter.grad for parameter in model.parameters()], 0.01 * (1 + step % 2 / 2))
        optimizer.step()
    return relative_error(arrived + residual_of(optimizer), expected)


@parameterized.expand([(hook, loop) for hook in LOW_RANK for loop in ("gan", "accumulate", "scale")])
def test_error_feedback_keeps_exactly_what_the_loop_used(hook, loop):
    assert on_ranks(lost_share, hook, loop)[0] < 1e-5


def lost_share_of_matrices_of_one_shape():
    """Small matrices of one shape are stacked, and take other code than a matrix alone."""
    accelerator = accelerator_for(fields_for("power_sgd", bucket_cap_mb=25))
    model = Dictated([torch.zeros(40, 33) for _ in range(3)])
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    expected = arrived = 0
    for step in range(4):
        by_rank = [noise((3, 40, 33), step, rank) for rank in range(2)]
        arrived += flat(exchange(model, by_rank[dist.get_rank()].unbind()))
        expected += flat(sum(by_rank) / 2)
        optimizer.step()
    return relative_error(arrived, expected), relative_error(arrived + residual_of(optimizer), expected)


def test_error_feedback_loses_nothing_of_stacked_matrices():
    without_residual, with_residual = on_ranks(lost_share_of_matrices_of_one_shape)[0]
    assert with_residual < 1e-5 and without_residual > 0.5


def weights_after(hook, loop):
    """Each loop takes the same steps on the same gradients, but for one that it throws away at step 3."""
    _, model, optimizer = dictated(fields_for(hook))
    scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=loop == "own scaler")
    for step in range(7):
        if step == 3 and loop == "own scaler":
            for _ in range(6):
                scaler.scale(model(own_gradients(99)) * math.inf).backward()
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        elif step == 3 and loop != "plain":
            optimizer.param_groups[0]["lr"] = 0
            exchange(model, own_gradients(99), 2.0**14 if loop == "spike at rate 0" else 1)
            optimizer.step(), optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] = 0.1
        scaler.scale(model(own_gradients(step))).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    return weights_of(model)


@parameterized.expand(
    [(hook, *pair) for hook in LOW_RANK for pair in (("own scaler", "plain"), ("spike at rate 0", "step at rate 0"))]
)
def test_it_need_not_know_the_loss_scale_or_the_rate(hook, loop, harmless):
    assert relative_error(*(on_ranks(weights_after, hook, each)[0] for each in (loop, harmless))) < 1e-5


def returned_share(hook):
    """How much of a gradient that was cleared without a step is in later ones."""
    _, model, optimizer = dictated(fields_for(hook))
    cleared = flat(own_gradients(99, 0))
    for step in range(4):
        exchange(model, own_gradients(step))
        optimizer.step()
        if step == 1:
            exchange(model, own_gradients(99, 0))
    return (residual_of(optimizer) @ cleared / cleared.square().sum()).item()


@parameterized.expand(LOW_RANK)
def test_a_gradient_that_is_cleared_without_a_step_does_not_come_back(hook):
    assert abs(on_ranks(returned_share, hook)[0]) < 0.05


def resume_a_gan(skips_last):
    def steps(model, optimizer, numbers):
        for step in numbers:
            exchange(model, own_gradients(100 + step))
            exchange(model, own_gradients(step), 1e4 if step == 4 else 1)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            if not (skips_last and step == 4):
                optimizer.step()
        return flat(exchange(model, own_gradients(9))) if step > 4 else None

    (_, *straight), (_, *resumed) = (dictated(fields_for("power_sgd")) for _ in range(2))
    steps(*straight, range(5))
    resumed[1].load_state_dict(copy.deepcopy(straight[1].state_dict()))
    return relative_error(steps(*resumed, range(5, 8)), steps(*straight, range(5, 8)))


@pytest.mark.parametrize("skips_last", [False, True])
def test_a_checkpoint_just_after_a_spike_resumes_exactly(skips_last):
    assert on_ranks(resume_a_gan, skips_last)[0] < 1e-4


def rarely_used(hook, view):
    """Gradients pile up over backwards, so that an unused parameter's is not zero."""
    _, model, optimizer = dictated(fields_for(hook, find_unused_parameters=True, gradient_as_bucket_view=view))
    expected = 0
    for step in range(7):
        users = [(0, 1), (), (1,), ()][step % 4]
        given = [
            [g if i != 2 or rank in users else None for i, g in enumerate(own_gradients(step, rank))]
            for rank in (0, 1)
        ]
        model(given[dist.get_rank()]).backward()
        expected += sum(flat(torch.zeros(SHAPES[2]) if g is None else g for g in own) for own in given) / 2
    return relative_error(flat(gradients_of(model)) + residual_of(optimizer), expected)


@parameterized.expand([(hook, view) for hook in LOW_RANK for view in (False, True)])
def test_an_unused_branch_loses_no_residual(hook, view):
    assert max(on_ranks(rarely_used, hook, view)) < 1e-4


@pytest.mark.parametrize("hook", LOW_RANK)
@quick
@given(parameters=WIDE_TYPES, bucket=BUCKETS, scales=st.tuples(*[st.sampled_from([0.25, 4.0, 65536.0])] * 3))
def test_state_is_free_of_the_loss_scale(hook, parameters, bucket, scales):
    scaled, plain = (
        on_ranks(exchange_steps, hook, parameters, bucket, scales=scales)[0],
        on_ranks(exchange_steps, hook, parameters, bucket)[0],
    )
    assert relative_error(scaled["residual"], plain["residual"]) < 1e-3


@parameterized.expand(LOW_RANK)
def test_at_rank_1_a_zero_gradient_keeps_the_residual_too(hook):
    on_ranks(zero_steps, hook, {"matrix_approximation_rank": 1})
