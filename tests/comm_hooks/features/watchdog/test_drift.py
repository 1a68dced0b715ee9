"""Ranks whose weights have drifted apart get one warning, and loops that are right get none."""

import copy
import io
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

from accelerate.comm_hooks import attach
from accelerate.comm_hooks.features.watchdog.entry import _watchdog
from accelerate.comm_hooks.preparation.registry import process_registry
from accelerate.local_sgd import LocalSGD

from ...ranks import messages, on_ranks
from ...training import accelerator_for, loss_on_batch, mlp, prepared_mlp, train, trained_weights
from .scripts import NO_HOOK


TIMEOUT, FP16 = {"stall_timeout": 600}, {"comm_hook": "fp16"}
LOCAL_STEPS = {"sync_every": 4, "comm_state_option": "start_localSGD_iter=0"}


def outcome(scenario, *arguments):
    """The warnings of `scenario`, which returns its model, and the occasions on which this rank hashed its weights."""
    from accelerate.comm_hooks.features.watchdog.drift import Comparer

    occasions, take = [], Comparer._take
    Comparer._take = lambda self, handle, when, **rest: (occasions.append(when), take(self, handle, when, **rest))
    try:
        with messages() as said:
            model = scenario(*arguments)
            comparer = _watchdog().comparers[process_registry().handle_of(model)]
            for _ in range(2):
                deadline = time.monotonic() + 20
                while (comparer._ready or comparer._posted) and time.monotonic() < deadline:
                    time.sleep(0.01)
                dist.barrier()
            comparer.warn()
    finally:
        Comparer._take = take
    return [text for text in said if "differ" in text], occasions


def warnings_of(scenario, *arguments, size=2):
    (said, occasions), *others = on_ranks(outcome, scenario, *arguments, size=size)
    assert occasions and not any(other for other, _ in others)
    return said


def with_another_rate(fields):
    accelerator, model, optimizer = prepared_mlp(fields)
    if dist.get_rank() == 2:
        optimizer.param_groups[0]["lr"] = 0.03
    train(accelerator, model, optimizer, range(6))
    return model


@pytest.mark.parametrize("fields", [FP16, TIMEOUT, NO_HOOK], ids=str)
def test_another_rate_is_told_once_with_the_rank_and_the_tensor(fields):
    (warning,) = warnings_of(with_another_rate, fields, size=3)
    assert "of rank 2 differ from those of rank 0, in `0.weight` and 7 more of 8 tensors, after step 1." in warning
    assert "(ranks 0, 1: 0.01; rank 2: 0.03)" in warning


def resumed_on_one_rank(fields, folder):
    accelerator, model, optimizer = prepared_mlp(fields)
    train(accelerator, model, optimizer, range(2))
    accelerator.save_state(folder)
    dist.barrier()
    accelerator, model, optimizer = prepared_mlp(fields)
    if dist.get_rank() == 1:
        accelerator.load_state(folder)
    train(accelerator, model, optimizer, range(2))
    return model


def test_a_sharded_optimizer_whose_weights_always_agree_is_judged_by_rates_and_loads(tmp_path):
    sharded = {"shard_optimizer": True}
    assert "(ranks 0, 1: 0.01; rank 2: 0.03)" in warnings_of(with_another_rate, sharded, size=3)[0]
    assert "`load_state` after step 1 (rank 0: 0; rank 1: 1)" in warnings_of(resumed_on_one_rank, sharded, tmp_path)[0]


def with_a_layer_unfrozen_late():
    accelerator, model = accelerator_for(FP16), mlp()
    model[2].bias.requires_grad_(False)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    train(accelerator, model, optimizer, range(7))
    model.module[2].bias.requires_grad_(True)
    train(accelerator, model, optimizer, range(7, 9))
    return model


def with_a_load_on_one_rank(folder, is_whole_state):
    accelerator, model, optimizer = prepared_mlp(FP16)
    accelerator.save_state(folder / "early")
    early = copy.deepcopy(model.module.state_dict())
    train(accelerator, model, optimizer, range(9))
    accelerator.save_state(folder / "late")
    dist.barrier()
    if is_whole_state:
        accelerator.load_state(folder / ("early", "late")[dist.get_rank()])
    else:
        model.module.load_state_dict(early if dist.get_rank() else model.module.state_dict())
        train(accelerator, model, optimizer, range(2))
    return model


def updated_by_hand(rates):
    model = accelerator_for(FP16).prepare(mlp())
    for step in range(6):
        loss_on_batch(model, step).backward()
        for parameter in model.parameters():
            parameter.data -= rates[dist.get_rank()] * parameter.grad
            parameter.grad = None
    return model


def with_datasets_of(sizes):
    accelerator, model, optimizer = prepared_mlp(FP16)
    accelerator.prepare(DataLoader(range(sizes[dist.get_rank()]), batch_size=8))
    train(accelerator, model, optimizer, range(3))
    model.accelerator = accelerator
    return model


def test_other_ways_to_drift(tmp_path):
    assert "in `2.bias`, after step 8." in warnings_of(with_a_layer_unfrozen_late)[0]
    assert "after call 1 of `load_state`" in warnings_of(with_a_load_on_one_rank, tmp_path, True)[0]
    assert "after step 9." in warnings_of(with_a_load_on_one_rank, tmp_path, False)[0]
    assert "after step 4." in warnings_of(updated_by_hand, (0.1, 0.2))[0]
    assert "(rank 0: 400; rank 1: 320)" in warnings_of(with_datasets_of, (400, 320))[0]
    assert not warnings_of(updated_by_hand, (0.1, 0.1)) + warnings_of(with_datasets_of, (400, 400))


def sharded(shape, odd_rank):
    model = mlp()
    fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :]))
    attach(model, "no", **TIMEOUT)
    optimizer = torch.optim.SGD(model.parameters(), 0.3 if dist.get_rank() == odd_rank else 0.1)
    for step in range(3):
        loss_on_batch(model, step).backward()
        optimizer.step()
    return model


def test_shards_are_compared_only_with_their_replicas():
    assert not warnings_of(sharded, (2,), None) + warnings_of(sharded, (2, 2), None, size=4)
    assert "learning rates differ" in warnings_of(sharded, (2,), 1)[0]
    assert "weights of rank 3 differ from those of rank 1," in warnings_of(sharded, (2, 2), 3, size=4)[0]


def sam(fields):
    """Each rank climbs along its own gradient, takes the averaged gradient there, and comes back."""
    accelerator, model, optimizer = prepared_mlp(fields)
    for step in range(5):
        with model.no_sync():
            loss_on_batch(model, step).backward()
        kept = [parameter.detach().clone() for parameter in model.parameters()]
        for parameter in model.parameters():
            parameter.data += 0.05 * parameter.grad
        optimizer.zero_grad()
        loss_on_batch(model, step).backward()
        for parameter, weights in zip(model.parameters(), kept):
            parameter.data.copy_(weights)
        optimizer.step()
        optimizer.zero_grad()
    return model


def accumulating(fields):
    accelerator, model, optimizer = prepared_mlp(fields, gradient_accumulation_steps=2)
    for step in range(18):
        with accelerator.accumulate(model):
            train(accelerator, model, optimizer, [step])
        # Evaluating other weights, on one rank alone.
        if dist.get_rank() == 0 and "sync_every" not in fields:
            with torch.no_grad():
                kept = model.module[0].bias.clone()
                model.module[0].bias.zero_()
                loss_on_batch(model, step)
                model.module[0].bias.copy_(kept)
    return model


def with_torchs_zero(fields):
    """Its inner optimizer has stepped only this rank's shard when the step hooks run."""
    accelerator = accelerator_for(fields)
    model = accelerator.prepare(mlp())
    train(accelerator, model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW), range(5))
    return model


def under_local_sgd(fields):
    """Its averages fall between the optimizer's steps, after which each rank steps alone again."""
    accelerator, model, optimizer = prepared_mlp(fields, gradient_accumulation_steps=2)
    train(accelerator, model, optimizer, range(3))
    with LocalSGD(accelerator, model, local_sgd_steps=3) as local_sgd:
        for step in range(12):
            with accelerator.accumulate(model):
                train(accelerator, model, optimizer, [step])
                local_sgd.step()
    return model


@pytest.mark.parametrize(
    "loop, fields",
    [
        (sam, FP16),
        (sam, TIMEOUT),
        (accumulating, FP16),
        (accumulating, {"shard_optimizer": True}),
        (accumulating, {"shard_gradients": True}),
        (with_torchs_zero, FP16),
        (under_local_sgd, FP16),
        (accumulating, LOCAL_STEPS),
        (sam, LOCAL_STEPS),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_ranks_that_differ_by_design_get_no_warning(loop, fields):
    assert warnings_of(loop, fields) == []


def test_it_compares_at_powers_of_two_and_changes_no_bit():
    _, occasions = on_ranks(outcome, accumulating, TIMEOUT)[0]
    assert occasions == [f"after step {step}" for step in (1, 2, 4, 8)]
    assert torch.equal(on_ranks(trained_weights, TIMEOUT, 5)[0], on_ranks(trained_weights, {}, 5)[0])


def pickled():
    _, model, _ = prepared_mlp(TIMEOUT)
    torch.save(model.module, stream := io.BytesIO())
    twin = copy.deepcopy(model)
    twin.module.load_state_dict(model.module.state_dict())
    loss_on_batch(twin, 0).backward()
    return stream.getvalue()


def test_a_pickled_model_holds_nothing_of_ours():
    assert b"accelerate" not in on_ranks(pickled)[0]


def refusals():
    with pytest.raises(ValueError, match="stall_timeout.*at least 1"):
        prepared_mlp({"stall_timeout": 0})
    with messages() as said:
        prepared_mlp({"stall_timeout": 10**6})
    return said


def test_a_timeout_that_cannot_take_effect_says_so():
    assert "the process group's own timeout ends a wait after 1800 seconds" in on_ranks(refusals)[0][0]
