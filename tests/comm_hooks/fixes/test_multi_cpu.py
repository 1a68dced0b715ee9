"""What DDP does on GPUs, it does on CPU ranks."""

import torch

from accelerate import Accelerator

from ..ranks import on_ranks


def prepared_loss():
    return type(Accelerator(cpu=True).prepare(torch.nn.MSELoss()))


def test_a_module_with_nothing_to_train_is_not_wrapped():
    assert on_ranks(prepared_loss)[0] is torch.nn.MSELoss


def summed_gradient():
    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(torch.nn.Linear(1, 1))
    with accelerator.join_uneven_inputs([model], even_batches=False):
        for _ in range(3 - 2 * accelerator.process_index):
            model(torch.ones(1)).backward()
            gradient = model.module.bias.grad.item()
            model.zero_grad()
    return gradient


def test_a_rank_that_has_run_out_of_inputs_sends_zeros():
    assert on_ranks(summed_gradient) == [0.5, 1]
