"""A tensor of which most values get no gradient travels in 16 bits from then on."""

import torch
from parameterized import parameterized

from ...ranks import messages, on_ranks
from ...training import Dictated, accelerator_for, exchange, fields_for, the_same_everywhere
from .starving import check_only_the_first_was_moved, starving_and_healthy
from .traits import CODECS


def after_nine_steps(hook):
    model = accelerator_for(fields_for(hook)).prepare(Dictated([torch.zeros(128, 128) for _ in range(2)]))
    with messages() as said:
        for step in range(9):
            gradients = exchange(model, starving_and_healthy(step))
    check_only_the_first_was_moved(said, *gradients)
    return gradients


@parameterized.expand(CODECS)
def test_it_is_moved_on_every_rank_and_named_once(hook):
    the_same_everywhere(on_ranks(after_nine_steps, hook))
