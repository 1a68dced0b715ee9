"""The base's `LocalSGD`."""

import torch
from torch import nn

from accelerate.local_sgd import LocalSGD

from ...ranks import bytes_written, counts_bytes, messages, on_ranks
from ...training import noise, relative_error, the_same_everywhere, train, weights_of
from .replicas import prepared, versions_of


def trained(hook, as_stock=False):
    """How far the trained weights move, and the bytes. One layer is trained for a step only, and one never."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(24, 400), nn.Linear(400, 400).requires_grad_(False), nn.Linear(400, 24))
    accelerator, model, optimizer = prepared(hook, module)
    start, before = weights_of(module[::2]), bytes_written()
    with messages() as said, model.no_sync() if as_stock else LocalSGD(accelerator, model, 3) as local_sgd:
        for step in range(4):
            train(accelerator, model, optimizer, [step])
            if not as_stock:
                local_sgd.step()
            for parameter in model.parameters() if as_stock and step >= 2 else ():
                parameter.data = accelerator.reduce(parameter.data, "mean")
            module[0].requires_grad_(False)
    assert not said
    return weights_of(module[::2]) - start, bytes_written() - before


@counts_bytes
def test_it_skips_frozen_weights_and_compresses_under_a_hook():
    (stock, all_bytes), (exact, fewer) = (on_ranks(trained, "no", as_stock)[0] for as_stock in (True, False))
    assert torch.equal(exact, stock) and fewer < all_bytes / 8
    results = on_ranks(trained, "int4")
    assert 0.02 < relative_error(the_same_everywhere([moved for moved, _ in results]), exact) < 0.25
    assert results[0][1] < fewer / 3


def after_a_load(is_alike):
    """The error of the average, as a share of what the steps since the load have changed."""
    accelerator, model, optimizer = prepared("int4")
    with LocalSGD(accelerator, model, 8) as local_sgd:
        for step in range(4):
            if step == 2:
                key = 0 if is_alike else accelerator.process_index
                model.load_state_dict({name: noise(each.shape, key) for name, each in model.state_dict().items()})
                start = accelerator.reduce(weights_of(model), "mean")
            train(accelerator, model, optimizer, [step])
            local_sgd.step()
        exact = accelerator.reduce(weights_of(model), "mean")
    assert versions_of(model) == 1
    return relative_error(weights_of(model) - start, exact - start)


def test_what_the_script_loads_is_not_rounded_as_if_it_were_learned():
    assert 0.02 < on_ranks(after_a_load, True)[0] < 0.25 and on_ranks(after_a_load, False)[0] < 1e-4
