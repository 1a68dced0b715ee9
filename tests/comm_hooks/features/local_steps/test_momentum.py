"""What the outer momentum may do to a weight, and that a resume keeps it."""

import copy
import math

import pytest
import torch
import torch.distributed as dist

from ...ranks import messages, on_ranks
from ...training import noise, the_same_everywhere, train, weights_of
from .replicas import local, prepared


def warmed_up(**options):
    """With a momentum from two periods, and an optimizer without state."""
    accelerator, model, optimizer = prepared(local("no", **options), optimizer_class=torch.optim.SGD)
    train(accelerator, model, optimizer, range(8))
    return accelerator, model, optimizer


def changes(rate, steps):
    """By the exchange after so many more steps, and by the replicas' plain average."""
    accelerator, model, optimizer = warmed_up()
    before, optimizer.param_groups[0]["lr"] = weights_of(model), rate
    own = []
    optimizer.optimizer.register_step_post_hook(lambda *_: own.append(weights_of(model)))
    train(accelerator, model, optimizer, range(steps))
    accelerator.wait_for_everyone()
    return weights_of(model) - before, accelerator.reduce(own[-1] - before, "mean")


@pytest.mark.parametrize("rate", [1e-2, 1e-3])
def test_a_weight_moves_with_its_training_and_at_most_twice_as_far(rate):
    extended, plain = on_ranks(changes, rate, 4)[0]
    assert ((extended - plain).abs() <= plain.abs() + 1e-7).all() and extended.norm() > 1.2 * plain.norm()


def test_nothing_moves_at_a_rate_of_zero():
    assert not on_ranks(changes, 0, 4)[0][0].any()


def test_a_meeting_within_a_period_gives_the_plain_average():
    extended, plain = on_ranks(changes, 1e-2, 3)[0]
    assert (extended - plain).abs().max() < 1e-7 < 1e-4 < plain.abs().max()


def after_unlike_loads():
    accelerator, model, optimizer = warmed_up()
    model.load_state_dict({name: noise(each.shape, dist.get_rank()) for name, each in model.state_dict().items()})
    mean, optimizer.param_groups[0]["lr"] = accelerator.reduce(weights_of(model), "mean"), 0
    train(accelerator, model, optimizer, range(4))
    return (weights_of(model) - mean).abs().max()


def test_weights_that_replicas_have_loaded_are_averaged_and_no_more():
    assert on_ranks(after_unlike_loads)[0] < 1e-6


def after_diverging():
    accelerator, model, optimizer = warmed_up()
    saved = copy.deepcopy(model.state_dict())
    for rate in (math.inf, 0.01):
        model.load_state_dict(saved)
        optimizer.param_groups[0]["lr"] = rate
        train(accelerator, model, optimizer, range(4))
        assert weights_of(model).isfinite().all() == (rate < 1)


def test_a_diverged_run_goes_on_from_its_weights_alone():
    on_ranks(after_diverging)


def resumed(folder):
    """The weights of a run that never stopped, of one resumed in full, and of one resumed from its weights."""
    accelerator, model, optimizer = warmed_up()
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    weights, results = copy.deepcopy(model.state_dict()), []
    for run in ("straight", "whole", "weights"):
        if run != "straight":
            accelerator, model, optimizer = prepared(local("no"), optimizer_class=torch.optim.SGD)
        if run == "whole":
            accelerator.load_state(folder)
        elif run == "weights":
            model.load_state_dict(weights)
        train(accelerator, model, optimizer, range(8))
        results.append(weights_of(model))
    return torch.stack(results)


def test_a_resume_at_an_exchange_keeps_it_exactly(tmp_path):
    straight, whole, without = the_same_everywhere(on_ranks(resumed, tmp_path))
    assert torch.equal(whole, straight) and not torch.equal(without, straight)


def loaded_amiss():
    saved, optimizer = copy.deepcopy(warmed_up()[2].state_dict()), warmed_up(outer_momentum=0)[2]
    with messages() as said:
        optimizer.load_state_dict(saved)
    saved["ddp_comm_state"]["models"][0]["outer_velocities"][0] = torch.zeros(3)
    with pytest.raises(ValueError, match=r"`outer_velocities\[0\]` is no finite tensor of the shape"):
        optimizer.load_state_dict(saved)
    return said


def test_a_momentum_that_is_dropped_or_damaged_is_named():
    (warning,) = on_ranks(loaded_amiss)[0]
    assert "outer momentum is dropped" in warning
