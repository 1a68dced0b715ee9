"""A weight whose gradient is masked never moves. A new row of the table inherits all of it."""

import torch
import torch.distributed as dist
from parameterized import parameterized
from torch import nn

from ..ranks import TWO_BY_TWO, on_ranks
from ..training import (
    ALL_HOOKS,
    Dictated,
    accelerator_for,
    assert_hook_ran,
    fields_for,
    noise,
    the_same_everywhere,
    weights_of,
)


def masked_from_step_two(hook, way):
    """Another parameter has a logger's hook, on one rank alone."""
    accelerator, module = accelerator_for(fields_for(hook)), Dictated([torch.zeros(128, 128) for _ in range(3)])
    model, optimizer = accelerator.prepare(module, torch.optim.SGD(module.parameters(), lr=1))
    (weight, logged, _), mask = module.weights, noise((128, 128), 0) > 1
    for step in range(5):
        if step == 2:
            before = weight.detach().clone()
            if way == "before":
                weight.register_hook(lambda gradient: gradient * mask)
            else:
                weight.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", each.grad * mask))
            if accelerator.is_main_process:
                logged.register_hook(lambda gradient: None)
        model([noise((128, 128), step, index, dist.get_rank()) for index in range(3)]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_hook_ran(accelerator, 5)
    stats = accelerator.comm_stats()
    assert stats["compression_ratio_between_nodes" if stats["bytes_between_nodes"] else "compression_ratio"] > 1.9
    has_moved = weight != before
    assert not has_moved[~mask].any() and has_moved[mask].float().mean() > 0.9
    return weights_of(model)


@parameterized.expand([(hook, *case) for hook in ALL_HOOKS for case in (("before", 2), ("after", TWO_BY_TWO))])
def test_a_weight_that_a_hook_masks_never_moves(hook, way, size):
    the_same_everywhere(on_ranks(masked_from_step_two, hook, way, size=size))


def moved_rows(hook):
    accelerator, module = accelerator_for(fields_for(hook)), nn.Sequential(nn.Embedding(50, 64, 0), nn.Linear(64, 64))
    model, optimizer = accelerator.prepare(module, torch.optim.Adam(module.parameters(), lr=0.1))
    before = module[0].weight.detach().clone()
    for step in range(4):
        (model(torch.arange(40)) * noise((40, 64), step, dist.get_rank())).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_hook_ran(accelerator, 4)
    return (module[0].weight != before).any(1).nonzero().flatten().tolist()


@parameterized.expand(ALL_HOOKS)
def test_the_padding_and_the_unused_rows_of_an_embedding_never_move(hook):
    assert on_ranks(moved_rows, hook) == [list(range(1, 40))] * 2
