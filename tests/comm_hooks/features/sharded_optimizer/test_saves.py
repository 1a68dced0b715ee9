"""Checkpoints of a sharded optimizer together with a hook's state."""

from unittest.mock import patch

import pytest
import torch
from parameterized import parameterized

from accelerate import Accelerator

from ...checkpoint.runs import leg
from ...ranks import THREE_BY_TWO, TWO_BY_TWO, UNEQUAL, on_new_ranks, on_ranks
from ...runtime.checks import (
    said_on_an_unknown_device,
)
from ...training import (
    prepared_mlp,
    relative_error,
)
from ..power_sgd.saving import (
    check_moves_between_layouts,
    load_and_save_alone,
    load_before_the_model,
    save_alone,
    through_dcp,
    train_beside_a_saver,
)
from .building import GRADIENTS, STATE, both_fields, sharded, with_power_sgd


@both_fields
def test_without_streams_it_warns_that_a_save_may_time_out(field):
    assert "Saving" in on_ranks(said_on_an_unknown_device, {field: True}, "runtime.state_server")[0]


def where_state_is_loaded(fields, folder):
    accelerator = prepared_mlp(fields)[0]
    with (
        patch.object(Accelerator, "multi_device", True),
        patch("accelerate.accelerator.load_accelerator_state", return_value={}) as load,
    ):
        accelerator.load_state(folder)
    return {"cpu", "on_device"} & {argument for argument in load.call_args.args if isinstance(argument, str)}


@pytest.mark.parametrize("fields, place", [({STATE: True}, "cpu"), ({GRADIENTS: True}, "cpu"), ({}, "on_device")])
def test_a_sharded_optimizers_whole_state_never_reaches_a_device(fields, place, tmp_path):
    assert on_ranks(where_state_is_loaded, fields, str(tmp_path))[0] == {place}


@pytest.mark.parametrize(
    "fields, layouts",
    [
        (with_power_sgd(STATE), [TWO_BY_TWO, UNEQUAL, 2]),
        (sharded(GRADIENTS, "int4"), [TWO_BY_TWO, THREE_BY_TWO, UNEQUAL, 2, TWO_BY_TWO]),
    ],
)
def test_a_checkpoint_moves_between_layouts(fields, layouts, tmp_path):
    check_moves_between_layouts(fields, layouts, tmp_path)


@both_fields
def test_state_may_be_loaded_before_the_model_is_prepared(field, tmp_path):
    fields = with_power_sgd(field)
    on_ranks(leg, fields, range(4), save=tmp_path)
    resumed = on_ranks(load_before_the_model, tmp_path, fields)[0]
    assert relative_error(resumed, on_ranks(leg, fields, range(8))[0]["weights"]) < 1e-5


@both_fields
@pytest.mark.parametrize("way", ["helpers", "objects", "dicts"])
def test_dcp_resumes_exactly(field, way, tmp_path):
    assert on_ranks(through_dcp, sharded(field, "int4"), sharded(field, "int4"), way, tmp_path)[0] == (0, [])


@parameterized.expand(
    [(with_power_sgd(STATE), meanwhile) for meanwhile in ("train", "load", "free_memory", "end_training", "unwrap")]
    + [(sharded(GRADIENTS, "int4"), meanwhile) for meanwhile in ("train", "exit")]
)
def test_the_main_rank_saves_alone(fields, meanwhile):
    assert on_new_ranks(save_alone, fields, meanwhile, size=3) == [(0, None)] * 3


@both_fields
def test_a_rank_that_has_loaded_needs_no_peer_to_save(field):
    on_ranks(load_and_save_alone, with_power_sgd(field))


@both_fields
def test_a_save_on_another_thread_is_of_one_step_and_does_not_change_training(field):
    (beside, steps), (alone, _) = (on_ranks(train_beside_a_saver, {field: True}, saves)[0] for saves in (True, False))
    assert torch.equal(beside, alone) and all(len(numbers) == 1 for numbers in steps)
