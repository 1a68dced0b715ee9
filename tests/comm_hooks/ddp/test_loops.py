"""Loops that skip, clip or discard gradients, or go around the hook. A new row of the table inherits all of it."""

import torch
from parameterized import parameterized
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from ..ranks import (
    messages,
    on_ranks,
)
from ..training import (
    DISTINCT_HOOKS,
    assert_hook_ran,
    dictated,
    exchange,
    fields_for,
    flat,
    loss_on_batch,
    mean_gradient,
    own_gradients,
    prepared_mlp,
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
    assert_hook_ran(accelerator, 9)
    return max(norms[5:]) / ordinary


@parameterized.expand([(hook, way) for hook in DISTINCT_HOOKS for way in ("skip", "clip", "clamp", "by_hand")])
def test_a_spike_that_the_loop_has_tamed_does_not_come_back(hook, treatment):
    assert max(on_ranks(largest_after_a_spike, hook, treatment)) < 3


def train_unwrapped(hook, prepared_steps):
    accelerator, model, optimizer = prepared_mlp(fields_for(hook) if hook else {"comm_hook": allreduce_hook})
    with messages() as before:
        for step in range(prepared_steps):
            optimizer.step(lambda step=step: loss_on_batch(model, step).backward())
            optimizer.step()
    with messages() as after:
        train(accelerator, accelerator.unwrap_model(model), torch.optim.SGD(model.parameters()), range(3))
    return before, after


@parameterized.expand([(hook, 0) for hook in (*DISTINCT_HOOKS, None)] + [("fp16", 2)])
def test_a_hook_that_does_not_run_says_so_once(hook, prepared_steps):
    (before, after), other = on_ranks(train_unwrapped, hook, prepared_steps)
    assert not before and len(after) == 1 and "has not run" in after[0] and other == ([], [])
