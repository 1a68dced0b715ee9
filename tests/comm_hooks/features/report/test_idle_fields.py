"""A field that needs a prepared model or optimizer says so if training goes around it."""

import pytest
import torch

from ...ranks import messages, on_ranks
from ...training import accelerator_for, mlp, train


def said_in_training(fields, prepares_model):
    with messages() as said:
        accelerator, module = accelerator_for(fields), mlp()
        model = accelerator.prepare(module) if prepares_model else module
        train(accelerator, model, torch.optim.SGD(module.parameters()), range(2))
    return [line for line in said if "nothing has acted on" in line]


@pytest.mark.parametrize(
    "name, value, prepares_model",
    [("comm_report", True, False), ("sync_every", 4, False), ("shard_optimizer", True, True)],
)
def test_it_is_named_once(name, value, prepares_model):
    (line,), () = on_ranks(said_in_training, {name: value}, prepares_model)
    assert f"nothing has acted on `ddp_{name}`." in line
