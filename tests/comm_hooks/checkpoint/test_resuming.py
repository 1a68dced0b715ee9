"""What a checkpoint must do under every hook in the table."""

import pytest
from parameterized import parameterized

from accelerate.comm_hooks.config.table import HOOKS

from ..ranks import messages, on_new_ranks, on_ranks
from ..training import (
    ALL_HOOKS,
    DISTINCT_HOOKS,
    fields_for,
    mlp,
    prepared_mlp,
    relative_error,
    the_same_everywhere,
    train,
)
from ..traits import traits_of
from .runs import KEY, leg


def resume_each(folder):
    return {hook: leg(fields_for(hook), range(6, 12), folder / hook) for hook in ALL_HOOKS}


@pytest.fixture(scope="module")
def legs(tmp_path_factory):
    """By hook, the main rank's first six steps, and each rank's next six in new processes."""
    folder = tmp_path_factory.mktemp("checkpoints")
    saved = {hook: on_ranks(leg, fields_for(hook), range(6), save=folder / hook)[0] for hook in ALL_HOOKS}
    codes, resumed = zip(*on_new_ranks(resume_each, folder))
    assert codes == (0, 0), resumed
    return {hook: (saved[hook], [each[hook] for each in resumed]) for hook in ALL_HOOKS}


@pytest.mark.parametrize("hook", ALL_HOOKS)
def test_new_processes_resume_the_run(hook, legs):
    saved, resumed = legs[hook]
    (announcement,) = resumed[0]["said"]
    assert f"communication hook: {hook}" in announcement
    weights = the_same_everywhere([result["weights"] for result in resumed])
    before, after = saved["final"], resumed[1]["loaded"]
    assert before["steps"] == after["steps"]
    the_same_everywhere([before["residuals"], after["residuals"]])
    straight = on_ranks(leg, fields_for(hook), range(12))[0]["weights"]
    assert relative_error(weights, straight) <= traits_of(hook).resume_error


def keys_and_messages(hook):
    accelerator, model, optimizer = prepared_mlp(fields_for(hook))
    accelerator.prepare(mlp())
    train(accelerator, model, optimizer, range(1))
    with messages() as said:
        optimizer.state_dict()
        optimizer.load_state_dict(optimizer.optimizer.state_dict())
    return set(optimizer.state_dict()), said


@parameterized.expand(DISTINCT_HOOKS)
def test_only_a_hook_with_state_adds_a_key_or_misses_one(hook):
    keys, said = on_ranks(keys_and_messages, hook)[0]
    if HOOKS[hook].state and not traits_of(hook).pin:
        assert KEY in keys and "afresh" in said[0] and "left out" in said[1] and len(said) == 2
    else:
        assert keys == {"state", "param_groups"} and not said
