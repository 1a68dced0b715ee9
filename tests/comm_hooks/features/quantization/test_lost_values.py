"""A tensor of which many values get no gradient travels in 16 bits from then on."""

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized

from ...ranks import messages, on_ranks
from ...training import Dictated, accelerator_for, backward, exchange, fields_for, noise, the_same_everywhere
from .small_values import check_only_the_first_was_moved, uneven_and_even_gradients
from .traits import CODECS


def after_nine_steps(hook):
    model = accelerator_for(fields_for(hook)).prepare(Dictated([torch.zeros(128, 128) for _ in range(2)]))
    with messages() as said:
        for step in range(9):
            gradients = exchange(model, uneven_and_even_gradients(step))
    check_only_the_first_was_moved(said, *gradients)
    return gradients


@parameterized.expand(CODECS)
def test_it_is_moved_on_every_rank_and_named_once(hook):
    the_same_everywhere(on_ranks(after_nine_steps, hook))


def fitted(hook, share, size):
    """The error that Adam leaves in scattered weights with small gradients, and what is said."""
    is_small = torch.rand(128, 128, generator=torch.Generator().manual_seed(1)) < share
    accelerator, model = accelerator_for(fields_for(hook)), Dictated([torch.zeros(128, 128)])
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.03))
    (weight,) = model.parameters()
    with messages() as said:
        for step in range(100):
            miss = weight.detach() - 1 + noise((128, 128), step, dist.get_rank())
            backward(model, [torch.where(is_small, size, 1) * miss])
            optimizer.step()
    return (weight[is_small] - 1).square().mean().item(), len(said)


@parameterized.expand([("int8", 1 / 3, 1e-4), ("int8", 0.1, 1e-4), ("int4", 0.1, 1e-6), ("int4", 0.1, 1e-2)])
def test_weights_with_small_gradients_learn_even_if_they_are_a_tenth_of_their_tensor(hook, share, size):
    left, lines = on_ranks(fitted, hook, share, size)[0]
    assert left < 0.05 and lines == 1


def said_of_healthy_gradients(hook, period):
    """The gradients have heavy tails and uneven rows. With a `period` of 1 they repeat, as in comm-bench's replay."""
    model = accelerator_for(fields_for(hook)).prepare(Dictated([torch.zeros(64, 64) for _ in range(16)]))
    with messages() as said:
        for step in range(18):
            keys = [(index, step % period, dist.get_rank()) for index in range(16)]
            exchange(
                model, [noise((64, 64), *key) * noise((64, 64), 1, *key) * noise((64, 1), key[0]) for key in keys]
            )
    return said


@parameterized.expand([(hook, period) for hook in CODECS for period in (1, 100)])
@pytest.mark.slow
def test_values_that_round_to_zero_by_chance_move_no_tensor(hook, period):
    assert on_ranks(said_of_healthy_gradients, hook, period)[0] == []
