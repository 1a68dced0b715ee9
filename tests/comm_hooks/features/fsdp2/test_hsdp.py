"""HSDP, where the hook compresses the all-reduce between replicas."""

import math
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from accelerate.comm_hooks.features.fsdp2 import fsdp_internals
from accelerate.comm_hooks.preparation.registry import process_registry
from accelerate.test_utils.scripts.check_fsdp2_hooks import check_hook, sharding_accelerator

from ...ranks import TWO_BY_TWO, messages, on_ranks
from ...training import flat, noise, relative_error, the_same_everywhere
from .sharding import fields_of, needs_2_16, needs_hooks, prepared_by_hand, under_fsdp2, whole_gradients, whole_weights


def module_and_mesh(replicas=2):
    torch.manual_seed(0)
    mesh = dist.init_device_mesh("cpu", (replicas, 4 // replicas), mesh_dim_names=("replicate", "shard"))
    return nn.Sequential(nn.Linear(200, 301), nn.Tanh(), nn.Linear(301, 200)), mesh


def prepared(fields, replicas=2, **settings):
    module, mesh = module_and_mesh(replicas)
    return prepared_by_hand(module, fields, mesh, **settings)


def backward(model, step=0, factor=1):
    (model(noise((64, 200), step, dist.get_rank())).float().square().sum() * factor).backward()


@under_fsdp2
def one_step(fields, passes=1, divisor=None, **settings):
    """What is said, the gradients, the statistics, and what advice goes by. All but the last pass defer."""
    with messages() as said:
        accelerator, model = prepared(fields, **settings)
    if divisor:
        model.set_gradient_divide_factor(divisor)
        model.set_force_sum_reduction_for_comms(True)
    for step in range(passes):
        model.set_requires_all_reduce(step == passes - 1)
        backward(model, step)
    handle = process_registry().handle_of(model)
    return said, whole_gradients(model), handle.stats(), (handle.can_round_weights, handle.no_compression_reason)


def compared(fields, size=TWO_BY_TWO, **settings):
    """Rank 0's results, with the error of its gradients, which every replica must share."""
    results = on_ranks(one_step, fields, size=size, **settings)
    said, _, stats, advice = results[0]
    exact = on_ranks(one_step, {}, size=size, **settings)[0][1]
    return said, relative_error(flat(the_same_everywhere([each[1] for each in results])), flat(exact)), stats, advice


@needs_2_16
def test_only_the_traffic_between_machines_is_compressed():
    (line,), error, stats, advice = compared("int4")
    assert "gradients between replicas. Found 2 machines of 2 ranks" in line and advice == (False, None)
    assert 0.05 < error < 0.25 and stats["relative_error"] == pytest.approx(error, rel=0.3)
    assert stats["compression_ratio_between_nodes"] > 6.3 and stats["steps"] == 1
    assert stats["bytes_within_node"] == pytest.approx(
        compared(fields_of("auto", pin="no"))[2]["bytes_within_node"], rel=1e-3
    )


@needs_2_16
@pytest.mark.parametrize(
    "_, fields, size, settings, bound",
    [
        ("deferred", "int4", TWO_BY_TWO, {"passes": 3}, 0.25),
        ("summed", "int8", TWO_BY_TWO, {"divisor": 3.0}, 0.02),
        ("float16", "int4", TWO_BY_TWO, {"mp_policy": MixedPrecisionPolicy(None, torch.float16)}, 0.25),
        ("only_replicas", "int4", TWO_BY_TWO, {"replicas": 4}, 0.25),
        ("one_machine", "int4", 4, {"passes": 2}, 0.25),
        ("replicas_within_a_machine", "int4", "abab", {}, 0.25),
        ("unequal_machines", "int8", "aaab", {}, 0.02),
        ("slow_inside", fields_of("int4", within_node="int8", weights="int8"), TWO_BY_TWO, {}, 0.25),
        ("fp16", "fp16", TWO_BY_TWO, {}, 2e-3),
    ],
)
def test_replicas_end_with_the_same_bits(_, fields, size, settings, bound):
    said, error, stats, _ = compared(fields, size, **settings)
    assert len(said) == 1 and bound / 20 < error < bound and stats["steps"] == 1
    assert stats["relative_error"] == pytest.approx(error, rel=0.4)


@needs_2_16
def test_exclude_keeps_a_gradient_exact():
    exact, ours = (on_ranks(one_step, each, size=TWO_BY_TWO)[0][1] for each in ({}, fields_of("int4", exclude="0")))
    assert relative_error(ours[0], exact[0]) < 1e-6 < 0.05 < relative_error(ours[2], exact[2])


@needs_2_16
def test_rounded_weights_are_idle_within_a_machine():
    said, error, _, _ = compared(fields_of("no", weights="int8"))
    assert error < 1e-6 and len(said) == 1 and "no weights are gathered between machines" in said[0]


@under_fsdp2
def after_the_second_step(folder, resumes):
    accelerator, (module, mesh) = sharding_accelerator("int4"), module_and_mesh()
    model, optimizer = accelerator.prepare(fully_shard(module, mesh=mesh), torch.optim.AdamW(module.parameters()))
    if resumes:
        accelerator.load_state(folder)
    for step in range(resumes, 2):
        backward(model, step)
        optimizer.step()
        optimizer.zero_grad()
        if step == 0:
            accelerator.save_state(folder)
    assert accelerator.comm_stats()["compression_ratio_between_nodes"] > 6
    return whole_weights(model)


@needs_2_16
def test_a_resume_is_exact(tmp_path):
    runs = (on_ranks(after_the_second_step, tmp_path, resumes, size=TWO_BY_TWO) for resumes in (False, True))
    assert torch.equal(*map(the_same_everywhere, runs))


@under_fsdp2
def overflowed_and_chosen():
    accelerator, model = prepared("auto")
    for step in range(30):
        backward(model, step)
    model.zero_grad()
    backward(model, factor=math.inf if dist.get_rank() == 3 else 1)
    return accelerator.comm_stats()["auto_bits"], all(p.grad.to_local().isfinite().all() for p in model.parameters())


@needs_2_16
def test_all_ranks_make_one_choice_and_see_an_overflow():
    ((bits, is_finite),) = set(on_ranks(overflowed_and_chosen, size=TWO_BY_TWO))
    assert bits in (32, 16, 8, 4) and not is_finite


@needs_2_16
def test_a_scaler_accumulation_and_frozen_and_unused_parameters():
    on_ranks(checked, size=TWO_BY_TWO)


@under_fsdp2
def checked():
    check_hook("int4", "exact", torch.bfloat16, 101, replicas=2)


def on_an_older_torch(replicas):
    with patch.object(fsdp_internals, "takes_custom_all_reduce", return_value=False):
        return one_step("int4", replicas=replicas)


@needs_hooks
@pytest.mark.parametrize("replicas", [2, 4])
def test_an_older_torch_is_told_which_version_it_needs(replicas):
    (warning,), _, stats, (_, no_compression_reason) = on_ranks(on_an_older_torch, replicas, size=TWO_BY_TWO)[0]
    assert "needs torch 2.16" in warning and stats["compression_ratio_between_nodes"] == pytest.approx(1, rel=1e-3)
    assert replicas == 4 or (no_compression_reason in warning and stats["bytes_between_nodes"] > 0)
