"""Loops that skip, clip or discard gradients, or go around the hook. A new row of the table inherits all of it."""

import copy

import pytest
import torch
from parameterized import parameterized
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from ..ranks import messages, on_ranks
from ..training import (
    ALL_HOOKS,
    LOW_RANK,
    dictated,
    exchange,
    fields_for,
    flat,
    gradients_of,
    loss_on_batch,
    mean_gradient,
    own_gradients,
    prepared_mlp,
    relative_error,
    residual_of,
    train,
)


def largest_after_a_spike(hook, treatment):
    """The largest norm that follows a spike, over that of an ordinary gradient."""
    accelerator, model, optimizer = dictated(fields_for(hook))
    ordinary, norms = mean_gradient(0).norm().item(), []
    for step in range(9):
        norms.append(flat(exchange(model, own_gradients(step), 1e4 if step == 4 else 1)).norm().item())
        if treatment == "clip":
            torch.nn.utils.clip_grad_norm_(model.parameters(), ordinary)
        elif treatment == "clamp":
            accelerator.clip_grad_value_(model.parameters(), 2)
        if treatment != "by_hand" and (step != 4 or treatment != "skip"):
            optimizer.step()
    return max(norms[5:]) / ordinary


@parameterized.expand([(hook, way) for hook in ALL_HOOKS for way in ("skip", "clip", "clamp", "by_hand")])
def test_a_spike_that_the_loop_has_tamed_does_not_come_back(hook, treatment):
    assert max(on_ranks(largest_after_a_spike, hook, treatment)) < 3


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
        size = 1000 if loop == "spike" and step == 12 else 1
        for batch in batches:
            (model(own_gradients(batch)) * size).backward()
        if step >= 10:
            expected = expected + size * sum(map(mean_gradient, batches))
            arrived += flat(gradients_of(model))
        if loop == "scale":
            torch._foreach_mul_([parameter.grad for parameter in model.parameters()], 0.01 * (1 + step % 2 / 2))
        optimizer.step()
    return relative_error(arrived + residual_of(optimizer), expected)


@parameterized.expand([(hook, loop) for hook in LOW_RANK for loop in ("gan", "accumulate", "scale", "spike")])
def test_error_feedback_keeps_exactly_what_the_loop_used(hook, loop):
    assert on_ranks(lost_share, hook, loop)[0] < 1e-5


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


def train_unwrapped(hook, prepared_steps):
    accelerator, model, optimizer = prepared_mlp(fields_for(hook) if hook else {"comm_hook": allreduce_hook})
    with messages() as before:
        for step in range(prepared_steps):
            optimizer.step(lambda step=step: loss_on_batch(model, step).backward())
            optimizer.step()
    with messages() as after:
        train(accelerator, accelerator.unwrap_model(model), torch.optim.SGD(model.parameters()), range(3))
    return before, after


@parameterized.expand([(hook, 0) for hook in (*ALL_HOOKS, None)] + [("int4", 2)])
def test_a_hook_that_does_not_run_says_so_once(hook, prepared_steps):
    (before, after), other = on_ranks(train_unwrapped, hook, prepared_steps)
    assert not before and len(after) == 1 and "has not run" in after[0] and other == ([], [])
