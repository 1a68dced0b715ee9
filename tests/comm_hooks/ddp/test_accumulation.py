"""Accumulation without `no_sync` is as accurate as with it. A new row of the table inherits all of it."""

import torch
import torch.distributed as dist
from parameterized import parameterized

from ..ranks import TWO_BY_TWO, on_ranks
from ..training import (
    ALL_HOOKS,
    DISTINCT_HOOKS,
    ERROR,
    accumulation_error,
    dictated,
    exchange,
    fields_for,
    flat,
    gradients_of,
    mean_gradient,
    own_gradients,
    relative_error,
    the_same_everywhere,
)


@parameterized.expand(
    [(hook, {}, 2) for hook in ALL_HOOKS]
    + [(hook, {"gradient_as_bucket_view": True}, 3) for hook in DISTINCT_HOOKS]
    + [(hook, {"find_unused_parameters": True}, TWO_BY_TWO) for hook in DISTINCT_HOOKS]
)
def test_the_sum_is_as_accurate_as_one_that_is_sent_once(hook, ddp, size):
    once, each, halving = on_ranks(accumulation_error, fields_for(hook, **ddp), size=size)[0]
    assert 1e-5 < each < 1.3 * once and halving < 1.3 * once


def after_a_pass_that_skips_a_parameter(hook, view, reached_on):
    _, model, _ = dictated(fields_for(hook, find_unused_parameters=True, gradient_as_bucket_view=view))
    before, gradients = exchange(model, own_gradients(0)), own_gradients(1)
    gradients[2] = 0 * gradients[2] if dist.get_rank() in reached_on else None
    model(gradients).backward()
    return [torch.equal(old, new) for old, new in zip(before, gradients_of(model))]


@parameterized.expand(
    [(hook, view, ranks) for hook in DISTINCT_HOOKS for view in (False, True) for ranks in ((), (0,))]
)
def test_a_gradient_that_a_later_pass_does_not_reach_stays_as_it_is(hook, view, reached_on):
    assert on_ranks(after_a_pass_that_skips_a_parameter, hook, view, reached_on) == [[False, False, True, False]] * 2


def after_an_edit_on_one_rank(hook, edit):
    _, model, _ = dictated(fields_for(hook, lossless=True))
    exchange(model, own_gradients(0))
    weight = model.module.weights[2]
    if dist.get_rank() == 1 and edit == "add":
        weight.grad.data += 8
    elif dist.get_rank() == 1:
        weight.grad = None
    before = weight.grad.mean() if weight.grad is not None else torch.zeros(())
    dist.all_reduce(before)
    model([0 * gradient for gradient in own_gradients(1)]).backward()
    return flat(gradients_of(model)), abs(weight.grad.mean() - before / 2)


@parameterized.expand([(hook, edit) for hook in DISTINCT_HOOKS for edit in ("add", "clear")])
def test_an_edit_on_one_rank_is_averaged_as_under_plain_ddp(hook, edit):
    assert the_same_everywhere(on_ranks(after_an_edit_on_one_rank, hook, edit))[1] < 0.05


def when_one_rank_steps_for_all(hook, keeps_gradients):
    """Plain DDP trains in this way too. The last gradient is returned, with what plain DDP would give."""
    _, model, optimizer = dictated(fields_for(hook, lossless=True))
    for step in range(4):
        before = flat(gradients_of(model))
        dist.all_reduce(before)
        model(own_gradients(step)).backward()
        result = flat(gradients_of(model))
        if dist.get_rank() == 0:
            optimizer.step()
        if dist.get_rank() == 0 or not keeps_gradients:
            model.zero_grad()
    return result, relative_error(result, before / 2 + mean_gradient(3))


@parameterized.expand([(hook, keeps) for hook in DISTINCT_HOOKS for keeps in (False, True)])
def test_one_rank_alone_may_step_the_optimizer(hook, keeps_gradients):
    assert the_same_everywhere(on_ranks(when_one_rank_steps_for_all, hook, keeps_gradients))[1] < ERROR[hook]


def copies_and_bytes(set_to_none, backwards):
    accelerator, model, optimizer = dictated(fields_for("bf16"))
    for step in range(3):
        with torch.profiler.profile() as profile:
            accelerator.comm_stats(reset=True)
            for _ in range(backwards):
                model(own_gradients(step)).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    return sum(event.name == "aten::clone" for event in profile.events()), accelerator.comm_stats()["bytes_sent"]


def test_a_loop_with_one_backward_a_step_copies_nothing_and_sends_no_checksums():
    for set_to_none in (True, False):
        (copies, sent), (more_copies, _) = (on_ranks(copies_and_bytes, set_to_none, count)[0] for count in (1, 2))
        assert copies == 0 and more_copies == 4 and sent == 2 * len(flat(own_gradients(0, 0)))
