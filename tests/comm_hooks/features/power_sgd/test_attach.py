"""PowerSGD with no `Accelerator`: the handle carries its state."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from accelerate.comm_hooks import attach

from ...ranks import messages, on_ranks
from ...training import loss_on_batch, mlp, the_same_everywhere, weights_of


def attached():
    model = DistributedDataParallel(mlp())
    return model, attach(model, "power_sgd", comm_state_option="start_powerSGD_iter=1")


def take_steps(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in steps:
        loss_on_batch(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def differences_after_resuming(savers):
    model, handle = attached()
    take_steps(model, range(4))
    box = [handle.state_dict() if dist.get_rank() in savers else None]
    dist.broadcast_object_list(box, savers[-1])
    (resumed, resumed_handle), (forgetful, _) = attached(), attached()
    for other in (resumed, forgetful):
        other.load_state_dict(model.state_dict())
    with messages() as said:
        resumed_handle.load_state_dict(box[0])
    straight, *others = (take_steps(each, range(4, 8)) for each in (model, resumed, forgetful))
    assert not said
    return [(other - straight).abs().max().item() for other in others]


@pytest.mark.parametrize("savers", [[0], [1], [0, 1]])
def test_the_handles_state_resumes_exactly(savers):
    resumed, forgetful = the_same_everywhere(on_ranks(differences_after_resuming, savers))
    assert resumed < 1e-6 and forgetful > 1e-3


def loaded_without_the_hook():
    model, handle = attached()
    take_steps(model, range(2))
    saved = handle.state_dict()
    dist.barrier()
    other = attach(model, "fp16")
    with messages() as said:
        other.load_state_dict(saved)
    return said


def test_another_hook_says_that_it_drops_the_state():
    (warning,), others = on_ranks(loaded_without_the_hook)
    assert "state is dropped" in warning and not others
