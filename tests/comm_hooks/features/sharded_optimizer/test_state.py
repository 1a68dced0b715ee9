import copy
import os
import pickle

import pytest
import torch
from parameterized import parameterized
from torch.distributed.optim import ZeroRedundancyOptimizer

from ...models import Awkward
from ...ranks import on_ranks
from ...training import Dictated, accelerator_for, mlp, relative_error, the_same_everywhere, train, weights_of
from .building import WAYS, build


def state_after_training(way, name, feature):
    accelerator, model, optimizer, _ = build(way, name, feature)
    assert name == "Adagrad" or optimizer.state_dict()["state"] == {}
    train(accelerator, model, optimizer, range(3))
    if accelerator.is_main_process:
        duplicate = pickle.loads(pickle.dumps(optimizer)) if way.startswith("shard_") else optimizer
        return optimizer.state_dict(), duplicate.state_dict()


@parameterized.expand(
    [(way, "adamw", {}) for way in WAYS]
    + [
        ("shard_gradients", "adamw", {"model": Awkward}),
        ("shard_gradients", "Adafactor", {}),
        ("zero", "Adagrad", {}),
        ("shard_gradients", "NAdam", {}),
    ]
)
def test_the_state_dict_is_the_plain_optimizers(way, name, feature):
    expected = on_ranks(state_after_training, "plain", name, feature, size=3)[0][0]
    for actual in on_ranks(state_after_training, way, name, feature, size=3)[0]:
        assert actual.keys() == expected.keys() and actual["param_groups"] == expected["param_groups"]
        torch.testing.assert_close(actual["state"], expected["state"], rtol=1e-3, atol=1e-5, check_stride=False)


def leg(way, steps, load=None, save=None):
    accelerator, model, optimizer, _ = build(way, "fused")
    if load:
        accelerator.load_state(load)
    for step in steps:
        inputs = torch.randn(8, 24, generator=torch.Generator().manual_seed(step))
        accelerator.backward(model(inputs).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    if save:
        if not accelerator.is_main_process and way != "plain":
            optimizer.optimizer.state_dict = lambda: pytest.fail("a rank that writes nothing collected the state")
        accelerator.save_state(save)
    return weights_of(model)


@pytest.mark.parametrize(
    "before, after",
    [("shard_gradients", "plain"), ("plain", "shard_optimizer"), ("zero", "overlapped"), ("overlapped", "zero")],
)
def test_checkpoints_move_between_ways_and_world_sizes(before, after, tmp_path):
    """Every rank has the same batch, so the world size changes nothing."""
    on_ranks(leg, before, range(3), save=tmp_path, size=3)
    assert relative_error(on_ranks(leg, after, range(3, 6), tmp_path)[0], on_ranks(leg, "plain", range(6))[0]) < 1e-5


def stepped_before_prepare(zero):
    accelerator, model = accelerator_for({}), mlp()
    adam = torch.optim.Adam
    optimizer = ZeroRedundancyOptimizer(model.parameters(), adam) if zero else adam(model.parameters())
    model(torch.ones(24)).square().sum().backward()
    optimizer.step()
    return accelerator.prepare(model, optimizer)[1].state_dict()["state"]


def test_state_from_before_prepare_is_kept():
    the_same_everywhere([on_ranks(stepped_before_prepare, zero)[0] for zero in (False, True)])


def load_another_models():
    accelerator, model, optimizer, _ = build("shard_gradients")
    train(accelerator, model, optimizer, range(2))
    good, bad = (copy.deepcopy(optimizer.state_dict()) for _ in range(2))
    bad["state"][1]["exp_avg"] = torch.ones(5, 5)
    with pytest.raises(ValueError, match="shape"):
        optimizer.load_state_dict(bad)
    torch.testing.assert_close(optimizer.state_dict()["state"], good["state"], rtol=0, atol=0)


def test_state_of_the_wrong_shape_changes_nothing():
    on_ranks(load_another_models)


def share_of_state():
    accelerator, shapes = accelerator_for({"shard_optimizer": True}), [(5003, 40), (40, 40), (40,), (1,)]
    model = Dictated([torch.zeros(shape) for shape in shapes])
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    steps = []
    optimizer.optimizer.register_step_post_hook(lambda *arguments: steps.append(1))
    accelerator.backward(model([torch.ones(shape) for shape in shapes]))
    optimizer.step()
    assert steps == [1] and (weights_of(model) < 0).all()
    held = sum(state["exp_avg"].untyped_storage().nbytes() for state in optimizer.state.values())
    return held / (4 * len(weights_of(model)))


@parameterized.expand([(2,), (3,), (4,)])
def test_state_is_even_when_one_embedding_is_most_of_the_model(size):
    assert on_ranks(share_of_state, size=size) == pytest.approx([1 / size] * size, rel=0.05)


class Payload:
    """Would create a folder if it were unpickled."""

    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def send_an_object(route, folder):
    accelerator, model = accelerator_for({}), mlp()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adafactor)
    if route != "prepare":
        model, optimizer = accelerator.prepare(model, optimizer)
    train(accelerator, model, optimizer, range(1))

    def plant(state):
        for values in state.values():
            values["extra"] = Payload(folder)

    with pytest.raises(RuntimeError, match="add_safe_globals"):
        if route == "prepare":
            plant(optimizer.optim.state)
            accelerator.prepare(model, optimizer)
        elif route == "join":
            with accelerator.join_uneven_inputs([model], even_batches=False):
                plant(optimizer.state)
        else:
            plant(optimizer.state)
            accelerator.wait_for_everyone()
            optimizer.state_dict()
    accelerator.wait_for_everyone()


@pytest.mark.parametrize("route", ["prepare", "join", "save"])
def test_what_a_peer_sends_is_never_unpickled(route, tmp_path):
    on_ranks(send_an_object, route, str(tmp_path / "ran"))
    assert not (tmp_path / "ran").exists()


def pickle_the_model():
    accelerator, model, _, _ = build("shard_gradients")
    accelerator.backward(model(torch.ones(24)).sum())
    return pickle.dumps(model)


def test_a_pickled_model_names_nothing_of_ours():
    assert b"comm_hooks." not in on_ranks(pickle_the_model)[0]
