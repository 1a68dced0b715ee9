"""How local steps end: when the handle is closed, or when the module is prepared again."""

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from accelerate.comm_hooks import attach

from ...ranks import messages, on_ranks
from ...training import flat, loss_on_batch, mlp, train, weights_of
from .replicas import assert_has_learned_from_all, distinct, local, loss_on_own_outputs, prepared, versions_of


def by_hand_and_closed():
    model = DistributedDataParallel(mlp())
    handle, before = attach(model, "no", sync_every=8, comm_state_option="start_localSGD_iter=0"), weights_of(model)
    sent = 0
    for step in range(5):
        loss_on_batch(model, step).backward()
        sent += flat(parameter.grad for parameter in model.parameters())
        for parameter in model.parameters():
            parameter.data.sub_(parameter.grad, alpha=0.1)
            parameter.grad.zero_()
        handle.step()
        assert versions_of(model) == 1
    dist.all_reduce(sent)
    lag = (weights_of(model) - before + 0.05 * sent).abs().max()
    handle.close()
    return lag > 1e-3, (weights_of(model) - before + 0.05 * sent).abs().max() < 1e-6, versions_of(model)


def test_an_update_by_hand_ends_with_handle_step_and_close_sends_the_rest():
    assert on_ranks(by_hand_and_closed) == [(True, True, 1)] * 2


def on_after_close():
    accelerator, model, optimizer = prepared(local())
    train(accelerator, model, optimizer, range(6))
    with messages() as said:
        handle = attach(model, "no", sync_every=1)
        train(accelerator, model, optimizer, range(3))
    assert not said and handle.stats()["local_step_share"] == 0
    return versions_of(model), distinct(flat(state["exp_avg_sq"] for state in optimizer.state.values()))


def test_after_close_the_ranks_share_one_optimizer_state_and_train_as_plain_ddp():
    assert on_ranks(on_after_close) == [(1, 1)] * 2


def wrapped_again():
    accelerator, old, optimizer = prepared(local())
    train(accelerator, old, optimizer, range(6))
    accelerator, model, optimizer = prepared(local(), accelerator.unwrap_model(old))
    for step in range(60):
        loss_on_own_outputs(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_has_learned_from_all(model)


def test_a_module_that_is_prepared_again_follows_its_new_wrapper():
    on_ranks(wrapped_again)
