"""PowerSGD's state in a checkpoint."""

import copy
import math
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from parameterized import parameterized

from ...checkpoint.runs import KEY, leg
from ...ranks import TWO_BY_TWO, UNEQUAL, messages, on_ranks
from ...training import (
    Dictated,
    accelerator_for,
    dictated,
    exchange,
    fields_for,
    flat,
    mlp,
    own_gradients,
    prepared_mlp,
    relative_error,
    residual_of,
    the_same_everywhere,
    train,
)
from .saving import WARMING_UP, check_moves_between_layouts, load_before_the_model


def test_the_world_size_may_change(tmp_path):
    saved = on_ranks(leg, WARMING_UP, range(4), save=tmp_path, size=3)[0]["final"]
    resumed = on_ranks(leg, WARMING_UP, range(4, 6), tmp_path)[0]
    the_same_everywhere([saved["residuals"], resumed["loaded"]["residuals"]])
    assert len(saved["residuals"]) == 3 and resumed["final"]["steps"] == 6


@pytest.mark.parametrize(
    "before, after, words, residuals",
    [
        ({}, WARMING_UP, "starts afresh", 0),
        (WARMING_UP, {"comm_hook": "int8"}, "saved with power_sgd", 0),
        (WARMING_UP, fields_for("batched_power_sgd"), "saved with power_sgd", 3),
        (WARMING_UP, fields_for("power_sgd", options={"matrix_approximation_rank": 4}), "rank has changed", 3),
        (WARMING_UP, fields_for("power_sgd", options={"matrix_approximation_rank": 1}), "rank has changed", 3),
        (WARMING_UP, fields_for("power_sgd", options={"use_error_feedback": False}), "residual is dropped", 0),
    ],
)
def test_other_settings_keep_what_fits_and_say_so(before, after, words, residuals, tmp_path):
    on_ranks(leg, before, range(4), save=tmp_path)
    main, other = on_ranks(leg, after, range(4, 7), tmp_path)
    assert len(main["said"]) == 2 and words in main["said"][1] and not other["said"]
    assert len(main["loaded"]["residuals"]) == residuals
    assert the_same_everywhere([main["weights"], other["weights"]]).isfinite().all()


def load_without_hook(path):
    accelerator, _, optimizer = prepared_mlp({})
    with messages() as said:
        accelerator.load_state(path)
    return said, set(optimizer.state_dict())


def test_a_checkpoint_is_plain_data_that_torch_and_a_run_without_hook_load(tmp_path):
    on_ranks(leg, WARMING_UP, range(4), save=tmp_path)
    optimizer = torch.optim.AdamW(mlp().parameters())
    optimizer.load_state_dict(torch.load(tmp_path / "optimizer.bin", weights_only=True))
    assert len(optimizer.state) == 8
    said, keys = on_ranks(load_without_hook, tmp_path)[0]
    assert len(said) == 1 and "is dropped" in said[0] and keys == {"state", "param_groups"}


DAMAGE = {
    "newer": lambda saved: saved.update(format=2),
    "no_format": lambda saved: saved.pop("format"),
    "models": lambda saved: saved.update(models=3),
    "entry": lambda saved: saved["models"].append(None),
    "missing": lambda saved: saved["models"][0].pop("factors"),
    "steps": lambda saved: saved["models"][0].update(steps=-1),
    "index": lambda saved: saved["models"][0]["parameters"].append(99),
    "stray": lambda saved: saved["models"][0]["residuals"].update({"x": torch.ones(1)}),
    "type": lambda saved: saved["models"][0]["residuals"].update({0: "text"}),
    "shape": lambda saved: saved["models"][0]["residuals"].update({2: torch.ones(3)}),
    "factor": lambda saved: saved["models"][0]["factors"].update({2: torch.ones(2, 5)}),
    "habit": lambda saved: saved["models"][0]["habits"].update({0: [True, math.nan, 0]}),
    "nan": lambda saved: saved["models"][0]["residuals"][2].fill_(math.nan),
}


def load_damaged(name):
    accelerator, model, optimizer = prepared_mlp(WARMING_UP)
    train(accelerator, model, optimizer, range(3))
    damaged = copy.deepcopy(optimizer.state_dict())
    DAMAGE[name](damaged[KEY])
    train(accelerator, model, optimizer, range(2))
    before = copy.deepcopy((optimizer.state_dict()["state"], residual_of(optimizer)))
    with pytest.raises(ValueError, match="newer" if name == "newer" else "damaged"):
        optimizer.load_state_dict(damaged)
    the_same_everywhere([before, (optimizer.state_dict()["state"], residual_of(optimizer))])


@parameterized.expand(DAMAGE)
def test_damage_is_refused_and_changes_nothing(name):
    on_ranks(load_damaged, name)


def load_fixture():
    saved = torch.load(Path(__file__).with_name("format_1.bin"), weights_only=True)
    accelerator, model = accelerator_for(WARMING_UP), Dictated([torch.zeros(12, 20), torch.zeros(3)])
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    with messages() as said, patch.object(torch.Tensor, "__repr__", side_effect=AssertionError("it prints tensors")):
        optimizer.load_state_dict(saved)
    (stored,), (again,) = (state[KEY]["models"] for state in (saved, optimizer.state_dict()))
    assert (again["hook"], again["choice"]) == (stored["hook"], stored["choice"])
    the_same_everywhere([{key: entry[key] for key in stored.keys() - {"hook", "choice"}} for entry in (stored, again)])
    sent = flat(exchange(model, [torch.ones(12, 20), torch.ones(3)]))
    owed = flat([saved[KEY]["models"][0]["residuals"][0], torch.zeros(3)])
    assert not said and owed.any() and relative_error(sent + residual_of(optimizer), owed + 1) < 1e-5


def test_format_1_loads():
    on_ranks(load_fixture)


def two_optimizers():
    def prepare():
        accelerator, model, _ = dictated(fields_for("power_sgd"))
        weights = list(model.parameters())
        return model, accelerator.prepare(torch.optim.SGD(weights[:2], lr=1), torch.optim.SGD(weights[2:], lr=1))

    (model, optimizers), (resumed, new_optimizers) = prepare(), prepare()
    exchange(model, own_gradients(0))
    for old, new in zip(optimizers, new_optimizers):
        new.load_state_dict(old.state_dict())
    return relative_error(flat(exchange(resumed, own_gradients(1))), flat(exchange(model, own_gradients(1))))


def test_each_optimizer_carries_its_own_parameters_state():
    assert on_ranks(two_optimizers)[0] < 1e-5


def test_a_checkpoint_moves_between_layouts(tmp_path):
    check_moves_between_layouts(WARMING_UP, [TWO_BY_TWO, UNEQUAL, 2], tmp_path)


def test_state_may_be_loaded_before_the_model_is_prepared(tmp_path):
    on_ranks(leg, WARMING_UP, range(4), save=tmp_path)
    resumed = on_ranks(load_before_the_model, tmp_path, WARMING_UP)[0]
    assert relative_error(resumed, on_ranks(leg, WARMING_UP, range(8))[0]["weights"]) < 1e-5
