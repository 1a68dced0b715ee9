"""What `prepare` says under FSDP2, and what `comm_stats` counts."""

import gc
import weakref
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from accelerate import Accelerator
from accelerate.comm_hooks.features.fsdp2 import handle
from accelerate.comm_hooks.features.fsdp2.fsdp_internals import parameter_groups_of
from accelerate.comm_hooks.preparation.registry import process_registry
from accelerate.test_utils.scripts.check_fsdp2_hooks import Net, batch, sharding_accelerator

from ...ranks import LAYOUTS, bytes_written, counts_bytes, messages, on_ranks
from ...training import flat, mlp, noise, relative_error
from .sharding import (
    fields_of,
    needs_hooks,
    prepared_by_hand,
    prepared_net,
    train,
    under_fsdp2,
    whole_gradients,
    whole_weights,
)


pytestmark = needs_hooks


@under_fsdp2
def said_and_learned(fields, is_old=False):
    with messages() as said, patch.object(handle, "takes_custom_collectives", return_value=not is_old):
        run = prepared_net(fields)
    train(*run, range(1))
    return said, whole_weights(run[1])


def test_one_line_on_the_main_rank():
    (first, _), (second, _) = on_ranks(said_and_learned, fields_of("bf16", weights="int8"))
    assert len(first) == 1 and not second and not on_ranks(said_and_learned, {})[0][0]
    assert first[0].startswith(
        "DDP communication hook: bf16 (weights=int8), set by Python; compression starts at step 0. It acts on FSDP2's "
        "gradients and weights. Found 1 machine of 2 ranks. The INT codecs run on"
    )


@parameterized.expand(
    [
        (fields_of("power_sgd", start_powerSGD_iter=0), False, "PowerSGD needs"),
        ({"comm_hook": allreduce_hook}, False, "a hook of your own"),
        (fields_of("int4", weights="int8"), True, "torch 2.9"),
        (fields_of("no", exclude="up"), False, "exclude has no effect"),
    ]
)
def test_what_cannot_take_effect_warns_and_trains_as_plain_fsdp2(fields, is_old, words):
    said, weights = on_ranks(said_and_learned, fields, is_old)[0]
    assert len(said) == 1 and words in said[0] and torch.equal(weights, on_ranks(said_and_learned, {})[0][1])


def test_settings_that_do_nothing_beside_a_working_hook_warn():
    said, _ = on_ranks(said_and_learned, {**fields_of("int8", exclude="head,nowhere"), "bucket_cap_mb": 1})[0]
    assert len(said) == 3 and "'nowhere' matches no" in said[1] and "`bucket_cap_mb` has no effect" in said[2]


@under_fsdp2
def warning_and_width(policy):
    with messages() as said:
        accelerator, model = prepared_by_hand(nn.Linear(64, 64), "bf16", mp_policy=policy, reshard_after_forward=False)
    loss = model(noise((8, 64), 0)).sum()
    # What follows is the reduce-scatter alone.
    accelerator.comm_stats(reset=True)
    loss.backward()
    return any("16-bit already" in line for line in said), accelerator.comm_stats()["bytes_plain_ddp"] / (65 * 64)


@parameterized.expand(
    [
        ("no_policy", MixedPrecisionPolicy(), {4}),
        ("reduced_in_16_bits", MixedPrecisionPolicy(reduce_dtype=torch.bfloat16), {2}),
        ("reduced_in_32_bits", MixedPrecisionPolicy(torch.bfloat16, torch.float32), {4}),
        ("left_to_torch", MixedPrecisionPolicy(torch.bfloat16), {2, 4}),
    ]
)
def test_bf16_warns_exactly_if_fsdp2_hands_it_16_bits(_, policy, sizes):
    has_warned, bytes_a_value = on_ranks(warning_and_width, policy)[0]
    assert bytes_a_value in sizes and has_warned == (bytes_a_value == 2)


@under_fsdp2
def refusal(fields_by_rank):
    with pytest.raises(ValueError) as caught:
        prepared_net(fields_by_rank[dist.get_rank()])
    return str(caught.value)


@parameterized.expand(
    [
        ([None, "int4"], "rank 0: no hook; rank 1: int4"),
        ([{}, fields_of("no", weights="int8")], "weights=int8"),
    ]
)
def test_every_rank_raises(fields_by_rank, words):
    assert all(words in error for error in on_ranks(refusal, fields_by_rank))


@under_fsdp2
def beside_tensor_parallelism():
    """What is said, and the error of the gradients."""
    mesh, results = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tp")), []
    for hook in ("no", "int8"):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64))
        parallelize_module(module, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        with messages() as said:
            _, model = prepared_by_hand(module, hook, mesh["shard"])
        model(noise((8, 64), mesh["shard"].get_local_rank())).square().sum().backward()
        results.append(flat(whole_gradients(model)))
    return said, relative_error(results[1], results[0])


def test_the_traffic_of_tensor_parallelism_is_said_to_stay_exact():
    said, error = on_ranks(beside_tensor_parallelism, size=4)[0]
    assert sum("tensor parallelism stays exact" in line for line in said) == 1 and 1e-3 < error < 0.02


@under_fsdp2
def with_its_own_collective():
    accelerator, model = sharding_accelerator("int8"), mlp()
    mesh = dist.init_device_mesh("cpu", (2,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    own = type("Own", (type(parameter_groups_of(model[0])[0].comms[0]),), {})()
    model[0].set_custom_reduce_scatter(own)
    with messages() as said:
        accelerator.prepare(model)
    assert parameter_groups_of(model[0])[0].comms[0] is own and isinstance(model, FSDPModule)
    return said


def test_a_scripts_own_collective_is_left_alone():
    line, warning = on_ranks(with_its_own_collective)[0]
    assert (
        "int8" in line and warning == "The traffic of Linear stays exact: the script has set collectives of its own."
    )


@under_fsdp2
def counted_and_written(fields):
    """In two steps that sample no error."""
    accelerator, model = prepared_by_hand(nn.Linear(700, 1000), fields)
    for step in range(6):
        if step == 4:
            accelerator.comm_stats(reset=True)
            before = bytes_written()
        model(noise((8, 700), dist.get_rank())).square().sum().backward()
    return accelerator.comm_stats(model), bytes_written() - before


@counts_bytes
@pytest.mark.parametrize("size", [2, LAYOUTS[0]])
def test_the_counts_are_the_kernels_and_the_baseline_is_plain_fsdp2(size):
    choices = fields_of("auto", pin="no"), "int4", fields_of("int4", weights="int8")
    plain, gradients, both = results = [on_ranks(counted_and_written, fields, size=size)[0] for fields in choices]
    for stats, written in results:
        assert stats["steps"] == 2 and stats["wait_seconds"] > 0
        assert stats["bytes_sent"] == pytest.approx(written, rel=0.03)
        assert stats["bytes_plain_ddp"] == pytest.approx(plain[1], rel=0.03)
    key = "compression_ratio" if size == 2 else "compression_ratio_between_nodes"
    assert plain[0][key] == 1 and 2.5 < gradients[0][key] < 3 and both[0][key] > 7
    assert plain[0]["relative_error"] < 1e-6 and 0.05 < gradients[0]["relative_error"] < 0.25


@under_fsdp2
def prepared_twice_and_dropped():
    accelerator, model, optimizer = prepared_net("int4")
    model = accelerator.prepare(model)
    train(accelerator, model, optimizer, range(2))
    stats, reference = accelerator.comm_stats(), weakref.ref(model)
    model, optimizer = accelerator.free_memory(model, optimizer)
    gc.collect()
    return stats["steps"], reference() is None


def test_a_model_can_be_prepared_twice_and_is_freed():
    assert on_ranks(prepared_twice_and_dropped)[0] == (2, True)


@under_fsdp2
def searched():
    accelerator, model, _ = prepared_net("auto")
    bits = []
    with messages() as said:
        for step in range(30):
            model(batch(accelerator, step)).backward()
            bits.append(accelerator.comm_stats()["auto_bits"])
    return bits, said, accelerator.comm_stats()["compression_ratio"]


def test_auto_tries_its_candidates_and_all_ranks_settle_together():
    (bits, said, ratio), (other_bits, _, _) = on_ranks(searched)
    assert bits == other_bits and bits[0] == 0 and bits[-1] in (32, 16, 8, 4) and ratio > 1
    assert len(said) == 1 and all(f"{name} " in said[0] for name in ("chose", "no", "bf16", "int8", "int4"))


@under_fsdp2
def sharded_before_evaluation_mode():
    accelerator, mesh = Accelerator(cpu=True, comm_hook="int4"), dist.init_device_mesh("cpu", (2,))
    with messages() as said:
        model = accelerator.prepare_model(fully_shard(Net(), mesh=mesh), evaluation_mode=True)
        first = process_registry().handle_of(model)
        train(accelerator, model, torch.optim.SGD(model.parameters()), range(2))
        accelerator.prepare_model(model, evaluation_mode=True)
    assert process_registry().handle_of(model) is first
    return accelerator.comm_stats(), said


def test_a_model_that_comes_sharded_is_hooked_once_even_in_evaluation_mode():
    stats, (line,) = on_ranks(sharded_before_evaluation_mode)[0]
    assert stats["steps"] == 2 and stats["relative_error"] > 0.01 and "It acts on FSDP2's gradients" in line
