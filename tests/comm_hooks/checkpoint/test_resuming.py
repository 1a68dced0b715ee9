import copy
import gc
import math
import sys
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized

from ..ranks import LAYOUTS, messages, on_new_ranks, on_ranks
from ..training import (
    ALL_HOOKS,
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
    weights_of,
)
from .runs import KEY, leg


LOW_RANK = fields_for("power_sgd", options={"start_powerSGD_iter": 2})
SHARDED = fields_for("power_sgd", options={"start_powerSGD_iter": 2}, shard_optimizer=True)


@pytest.mark.parametrize("hook", ALL_HOOKS)
def test_new_processes_resume_the_run(hook, tmp_path):
    fields = fields_for(hook, options={"start_powerSGD_iter": 2} if "power" in hook else {})
    saved = on_ranks(leg, fields, range(6), save=tmp_path)[0]
    codes, resumed = zip(*on_new_ranks(leg, fields, range(6, 12), tmp_path))
    assert codes == (0, 0) and resumed[0]["said"] == []
    weights = the_same_everywhere([result["weights"] for result in resumed])
    before, after = saved["final"], resumed[1]["loaded"]
    assert before["steps"] == after["steps"]
    the_same_everywhere([before["residuals"], after["residuals"]])
    bound = {"power_sgd": 1e-5, "batched_power_sgd": 0.3}.get(hook, 0)
    assert relative_error(weights, on_ranks(leg, fields, range(12))[0]["weights"]) <= bound


def test_the_world_size_may_change(tmp_path):
    saved = on_ranks(leg, LOW_RANK, range(4), save=tmp_path, size=3)[0]["final"]
    resumed = on_ranks(leg, LOW_RANK, range(4, 6), tmp_path)[0]
    the_same_everywhere([saved["residuals"], resumed["loaded"]["residuals"]])
    assert len(saved["residuals"]) == 3 and resumed["final"]["steps"] == 6


def resumed_state(fields, load, save):
    """The state on loading, and that saved two steps later."""
    accelerator, model, optimizer = prepared_mlp(fields)
    if load:
        accelerator.load_state(load)
    loaded = load and torch.cat([weights_of(model), summary(optimizer)])
    train(accelerator, model, optimizer, range(3))
    accelerator.save_state(save)
    return loaded, torch.cat([weights_of(model), summary(optimizer)])


@pytest.mark.parametrize("fields", [SHARDED, fields_for("int4", shard_optimizer=True)])
def test_a_checkpoint_moves_between_layouts(fields, tmp_path):
    path = saved = None
    for number, layout in enumerate([*LAYOUTS, 2, LAYOUTS[0]]):
        loaded, after = on_ranks(resumed_state, fields, path, tmp_path / str(number), size=layout)[-1]
        assert path is None or torch.equal(loaded, saved)
        path, saved = tmp_path / str(number), after


@pytest.mark.parametrize("hook, layout", [*zip(["int2", "int1", "int4"], LAYOUTS)])
def test_a_resume_on_the_same_machines_is_exact(hook, layout, tmp_path):
    fields = fields_for(hook, options={"within_node": "int8"})
    on_ranks(leg, fields, range(3), save=tmp_path, size=layout)
    resumed, straight = (
        on_ranks(leg, fields, range(3, 6), tmp_path, size=layout),
        on_ranks(leg, fields, range(6), size=layout),
    )
    assert torch.equal(resumed[0]["weights"], straight[0]["weights"])


@pytest.mark.parametrize(
    "before, after, words, residuals",
    [
        ({}, LOW_RANK, "starts afresh", 0),
        (LOW_RANK, {"comm_hook": "int8"}, "saved with power_sgd", 0),
        (LOW_RANK, fields_for("batched_power_sgd"), "saved with power_sgd", 3),
        (LOW_RANK, fields_for("power_sgd", options={"matrix_approximation_rank": 4}), "rank has changed", 3),
        (LOW_RANK, fields_for("power_sgd", options={"matrix_approximation_rank": 1}), "rank has changed", 3),
        (LOW_RANK, fields_for("power_sgd", options={"use_error_feedback": False}), "residual is dropped", 0),
    ],
)
def test_other_settings_keep_what_fits_and_say_so(before, after, words, residuals, tmp_path):
    on_ranks(leg, before, range(4), save=tmp_path)
    main, other = on_ranks(leg, after, range(4, 7), tmp_path)
    assert len(main["said"]) == 1 and words in main["said"][0] and not other["said"]
    assert len(main["loaded"]["residuals"]) == residuals
    assert the_same_everywhere([main["weights"], other["weights"]]).isfinite().all()


def load_without_hook(path):
    accelerator, _, optimizer = prepared_mlp({})
    with messages() as said:
        accelerator.load_state(path)
    return said, set(optimizer.state_dict())


def test_a_checkpoint_is_plain_data_that_torch_and_a_run_without_hook_load(tmp_path):
    on_ranks(leg, LOW_RANK, range(4), save=tmp_path)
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
    accelerator, model, optimizer = prepared_mlp(LOW_RANK)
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
    saved = torch.load(Path(__file__).parents[1] / "fixtures" / "format_1.bin", weights_only=True)
    accelerator, model = accelerator_for(LOW_RANK), Dictated([torch.zeros(12, 20), torch.zeros(3)])
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    with messages() as said, patch.object(torch.Tensor, "__repr__", side_effect=AssertionError("it prints tensors")):
        optimizer.load_state_dict(saved)
    the_same_everywhere(
        [{**state[KEY]["models"][0], "hook": 0, "choice": 0} for state in (saved, optimizer.state_dict())]
    )
    sent = flat(exchange(model, [torch.ones(12, 20), torch.ones(3)]))
    owed = flat([saved[KEY]["models"][0]["residuals"][0], torch.zeros(3)])
    assert not said and owed.any() and relative_error(sent + residual_of(optimizer), owed + 1) < 1e-5


def test_format_1_loads():
    on_ranks(load_fixture)


def load_before_the_model(path, fields):
    accelerator, model = accelerator_for(fields), mlp()
    optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters(), lr=0.01))
    optimizer.load_state_dict(torch.load(path / "optimizer.bin"))
    assert optimizer.state_dict()[KEY]["models"][0]["steps"] == 4
    from safetensors.torch import load_model

    load_model(model, path / "model.safetensors")
    model = accelerator.prepare(model)
    train(accelerator, model, optimizer, range(4, 8))
    return weights_of(model)


@pytest.mark.parametrize("fields", [LOW_RANK, SHARDED])
def test_state_may_be_loaded_before_the_model_is_prepared(fields, tmp_path):
    on_ranks(leg, fields, range(4), save=tmp_path)
    resumed = on_ranks(load_before_the_model, tmp_path, fields)[0]
    assert relative_error(resumed, on_ranks(leg, fields, range(8))[0]["weights"]) < 1e-5


def summary(optimizer):
    return torch.cat(
        [residual_of(optimizer), flat(state["exp_avg"] for state in optimizer.state_dict()["state"].values())]
    )


def save_alone(fields, meanwhile):
    """The main rank dawdles and then saves, while the others do something else."""
    # As in a notebook, where an earlier cell has failed.
    sys.last_value = KeyError()
    accelerator, model, optimizer = prepared_mlp(fields)
    train(accelerator, model, optimizer, range(3))
    older = copy.deepcopy(optimizer.state_dict())
    train(accelerator, model, optimizer, range(3, 5))
    together = summary(optimizer)
    if accelerator.is_main_process:
        time.sleep(1.5 if meanwhile == "exit" else 0.3)
        model = accelerator.unwrap_model(model) if meanwhile == "unwrap" else model
        gc.collect()
        assert torch.equal(summary(optimizer), together)
    if meanwhile == "train":
        train(accelerator, model, optimizer, range(2))
    elif meanwhile == "load":
        optimizer.load_state_dict(older)
    elif meanwhile == "free_memory":
        model, optimizer = accelerator.free_memory(model, optimizer)
        gc.collect()
    elif meanwhile == "end_training":
        accelerator.end_training()


@parameterized.expand(
    [(SHARDED, meanwhile) for meanwhile in ("train", "load", "free_memory", "end_training", "exit", "unwrap")]
    # `SHARDED` has the residual too, but its step holds the peers back.
    + [(LOW_RANK, "train")]
)
def test_the_main_rank_saves_alone(fields, meanwhile):
    assert on_new_ranks(save_alone, fields, meanwhile, size=3) == [(0, None)] * 3


def load_and_save_alone(fields):
    accelerator, model, optimizer = prepared_mlp(fields)
    train(accelerator, model, optimizer, range(3))
    older, expected = copy.deepcopy(optimizer.state_dict()), summary(optimizer)
    train(accelerator, model, optimizer, range(2))
    if accelerator.is_main_process:
        optimizer.load_state_dict(older)
        assert torch.equal(summary(optimizer), expected)
    dist.barrier()


@parameterized.expand([(LOW_RANK,), (SHARDED,)])
def test_a_rank_that_has_loaded_needs_no_peer_to_save(fields):
    on_ranks(load_and_save_alone, fields)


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
