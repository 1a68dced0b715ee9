"""What a checkpoint keeps of local steps, and what a load does to a running replica."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.nn.parallel import DistributedDataParallel

from accelerate.comm_hooks import attach

from ...models import Awkward
from ...ranks import messages, on_ranks
from ...training import accelerator_for, hook_state_of, mlp, the_same_everywhere, train, weights_of
from .replicas import local, prepared, versions_of


def saved_after(steps, fields, model=mlp):
    accelerator, model, optimizer = prepared(fields, model())
    train(accelerator, model, optimizer, range(steps))
    return copy.deepcopy((model.state_dict(), optimizer.state_dict())) if accelerator.is_main_process else None


def resumed(saved, fields, model=mlp):
    """Returns the hook's state right after the load, and the share of local steps in the next four."""
    accelerator, model, optimizer = prepared(fields, model())
    with messages() as said:
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    state = hook_state_of(optimizer)
    train(accelerator, model, optimizer, range(4))
    assert versions_of(model) == 1 and hook_state_of(optimizer)["local_steps"] == state["local_steps"] + 4
    return state, accelerator.comm_stats()["local_step_share"], said


def assert_holds(state, saved):
    (stored,) = saved[1]["ddp_comm_state"]["models"]
    assert any(velocity.any() for velocity in stored["outer_velocities"].values())
    assert state["local_steps"] == stored["local_steps"]
    the_same_everywhere([state["outer_velocities"], stored["outer_velocities"]])


def test_the_count_and_the_momentum_resume_on_other_replicas_and_fragments():
    saved = on_ranks(saved_after, 9, local(), Awkward)[0]
    state, share, said = on_ranks(resumed, saved, local(period=3, start_localSGD_iter=10), Awkward, size=3)[0]
    assert_holds(state, saved)
    assert share == 0.75 and not said


def small():
    return torch.nn.Sequential(torch.nn.Linear(24, 3), torch.nn.Linear(3, 24))


def test_a_checkpoint_from_before_the_fragments_loads_whole():
    """Release 1.16.0+commhooks.3 wrote it, after 8 steps with `sync_every=4`."""
    saved = torch.load(Path(__file__).with_name("commhooks_3.bin"), weights_only=True)
    state, share, said = on_ranks(resumed, saved, local(), small)[0]
    assert_holds(state, saved)
    assert share == 1 and not said


def resumed_on_one_rank(saved):
    accelerator, model, optimizer = prepared(local(start_localSGD_iter=5))
    if dist.get_rank():
        optimizer.load_state_dict(saved[1])
    train(accelerator, model, optimizer, range(4))
    return accelerator.comm_stats()["local_step_share"]


def test_ranks_keep_one_clock_if_only_one_of_them_resumes():
    assert on_ranks(resumed_on_one_rank, on_ranks(saved_after, 6, local())[0]) == [1, 1]


def rolled_back(is_prepared):
    accelerator, model, optimizer = prepared(local() if is_prepared else local(outer_momentum=0))
    optimizer = optimizer if is_prepared else torch.optim.AdamW(model.parameters())
    train(accelerator, model, optimizer, range(6))
    saved, shared = copy.deepcopy((model.state_dict(), optimizer.state_dict())), weights_of(model)
    train(accelerator, model, optimizer, range(3))
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    optimizer.param_groups[0]["lr"] = 0
    train(accelerator, model, optimizer, range(4))
    return torch.equal(weights_of(model), shared)


@pytest.mark.parametrize("is_prepared", [True, False])
def test_a_roll_back_drops_what_was_pending(is_prepared):
    assert on_ranks(rolled_back, is_prepared) == [True, True]


def weights_under_resets(loads, is_inside_the_step):
    """SGD has no state, so a reset changes nothing."""
    accelerator, model, _ = prepared(local())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    fresh = optimizer.state_dict()

    def reset(*_):
        for load in loads:
            model.load_state_dict(model.state_dict()) if load == "model" else optimizer.load_state_dict(fresh)

    if is_inside_the_step:
        optimizer.register_step_post_hook(reset)
    for step in range(6):
        train(accelerator, model, optimizer, [step])
        if not is_inside_the_step:
            reset()
    return weights_of(model)


@pytest.mark.parametrize("loads, is_inside_the_step", [(["optimizer"], False), (["optimizer", "model"], True)])
def test_a_reset_of_the_optimizer_is_no_roll_back(loads, is_inside_the_step):
    assert torch.equal(*(on_ranks(weights_under_resets, each, is_inside_the_step)[0] for each in (loads, [])))


def loaded_amiss(saved):
    accelerator, model, optimizer = prepared(local(outer_momentum=0))
    with messages() as said:
        optimizer.load_state_dict(saved)
    saved["ddp_comm_state"]["models"][0]["outer_velocities"][0] = torch.zeros(3)
    with pytest.raises(ValueError, match=r"`outer_velocities\[0\]` is no finite tensor of the shape"):
        optimizer.load_state_dict(saved)
    return said


def test_a_momentum_that_is_dropped_or_damaged_is_named():
    (warning,) = on_ranks(loaded_amiss, on_ranks(saved_after, 6, local())[0][1])[0]
    assert "outer momentum is dropped" in warning


def with_distributed_checkpoint(folder, is_prepared):
    if is_prepared:
        accelerator, model, optimizer = prepared(local())
    else:
        attach(model := DistributedDataParallel(mlp()), **local())
        accelerator, optimizer = accelerator_for({}), torch.optim.Adam(model.parameters())
    train(accelerator, model, optimizer, range(2))
    for save in (
        lambda: get_state_dict(model, optimizer),
        lambda: dcp.save({"optimizer": optimizer}, checkpoint_id=folder),
        lambda: dcp.save({"optimizer": optimizer.state_dict()}, checkpoint_id=folder),
    ):
        with pytest.raises((ValueError, dcp.CheckpointException), match="`sync_every` cannot work.*save_state"):
            save()
    dcp.save({"model": model}, checkpoint_id=folder)


@pytest.mark.parametrize("is_prepared", [True, False])
def test_distributed_checkpoint_saves_the_model_and_is_refused_the_optimizer(tmp_path, is_prepared):
    on_ranks(with_distributed_checkpoint, tmp_path, is_prepared)
