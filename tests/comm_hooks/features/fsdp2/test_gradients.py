"""The reduce-scatter under each hook, against the exact average."""

import math

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

from accelerate.comm_hooks.features.fsdp2.fsdp_internals import parameter_groups_of
from accelerate.test_utils.scripts.check_fsdp2_hooks import batch, check_hook

from ...ranks import LAYOUTS, count_of, on_ranks
from ...training import ERROR, Dictated, flat, noise, relative_error
from ..quantization.traits import CODECS
from ..quantization.uneven import ALLOWED, PARAMETERS, adam_for, fit
from .sharding import (
    FSDP2_HOOKS,
    fields_of,
    needs_2_16,
    needs_hooks,
    prepared_by_hand,
    prepared_net,
    under_fsdp2,
    whole_gradients,
)


pytestmark = needs_hooks
# Among them: fewer rows than ranks, one row, a tiny tensor, and the same shape twice.
SHAPES = [(301, 70), (70,), (2, 900), (41, 3, 3, 16), (1, 2000), (5,), (64, 64), (64, 64), (2003,)]
# Each tensor has its own size, so a block that spanned two would drown the smaller.
SIZES = [1, 1e-3, 30, 1e-2, 1, 1e-3, 10, 1e-2, 1e-3]


def dictated(fields, frozen=(), **settings):
    module = Dictated([torch.zeros(shape) for shape in SHAPES])
    for index in frozen:
        module.weights[index].requires_grad_(False)
    return prepared_by_hand(module, fields, **settings)[1]


def gradients_on(rank, unused=()):
    made = [size * noise(shape, rank, index) for index, (shape, size) in enumerate(zip(SHAPES, SIZES))]
    return [None if index in unused else gradient for index, gradient in enumerate(made)]


def errors_of(model, unused=(), factor=1):
    """Of each tensor, or `None` where it has no gradient."""
    model.zero_grad()
    model(gradients_on(dist.get_rank(), unused)).backward()
    exact = [sum(each) / len(each) for each in zip(*map(gradients_on, range(dist.get_world_size())))]
    pairs = zip(whole_gradients(model), exact)
    return [None if ours is None else relative_error(ours, factor * average) for ours, average in pairs]


@under_fsdp2
def with_changing_layouts(hook):
    model = dictated(fields_of(hook, exclude="weights.3"), frozen=[1])
    return [errors_of(model, unused) for unused in ((), (6,), (7,), (0, 5), ())]


@parameterized.expand([(hook, (2, 3, LAYOUTS[0])[row % 3]) for row, hook in enumerate([*FSDP2_HOOKS, "int4"])])
def test_each_tensor_is_averaged_on_its_own_whichever_are_frozen_or_unused(hook, size):
    steps = on_ranks(with_changing_layouts, hook, size=size)[0]
    missing = [[index for index, error in enumerate(errors) if error is None] for errors in steps]
    assert missing == [[1], [1, 6], [1, 7], [0, 1, 5], [1]]
    first = steps[0]
    assert ERROR[hook] / 100 < first[0] and first[3] < 1e-6 and first[8] < 1e-2
    assert max(filter(None, first)) < ERROR[hook]
    assert all(error in (None, before) for errors in steps for error, before in zip(errors, first))


@under_fsdp2
def with_each_operation():
    summed = dictated("int8", mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float16))
    divided, forced = dictated("int8"), dictated("int8")
    divided.set_gradient_divide_factor(12)
    forced.set_force_sum_reduction_for_comms(True)
    by_columns = dictated("int8", shard_placement_fn=lambda p: Shard(1) if p.shape[1:2] in ((900,), (3,)) else None)
    return [errors_of(summed), errors_of(divided, factor=3 / 12), errors_of(forced), errors_of(by_columns)]


def test_sums_divide_factors_and_other_placements():
    for errors in on_ranks(with_each_operation, size=3)[0]:
        assert 1e-3 < max(errors) < ERROR["int8"]


@under_fsdp2
def with_later_features():
    module = Dictated([torch.zeros(shape) for shape in SHAPES])
    # FSDP2 then packs the first gradient and the seventh ahead of all others.
    module.weights[0].grad_dtype = module.weights[6].grad_dtype = torch.bfloat16
    uneven = dictated("int8", shard_placement_fn=lambda p: Shard(1) if p.dim() > 1 else None)
    separate = dictated("int8")
    separate.set_separate_reduce_scatter_group()
    return errors_of(prepared_by_hand(module, "int8")[1]), errors_of(uneven), errors_of(separate)


@needs_2_16
def test_gradients_of_several_types_uneven_columns_and_a_separate_group():
    for errors in on_ranks(with_later_features, size=3)[0]:
        assert 1e-3 < max(errors) < ERROR["int8"]


@under_fsdp2
def under_hsdp():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    return errors_of(dictated("int8", mesh=mesh))


def test_hsdp_averages_over_all_ranks():
    assert 1e-3 < max(on_ranks(under_hsdp, size=4)[0]) < ERROR["int8"]


@under_fsdp2
def with_a_gradient_on_one_rank():
    model, gradients = dictated("int8"), gradients_on(0, unused=[6] * dist.get_rank())
    model.set_reduce_scatter_unused_params(True)
    model(gradients).backward()
    return relative_error(whole_gradients(model)[6], gradients_on(0)[6] / 2)


@pytest.mark.skipif(not hasattr(FSDPModule, "set_reduce_scatter_unused_params"), reason="needs a later torch")
def test_a_parameter_that_one_rank_uses():
    assert 1e-3 < on_ranks(with_a_gradient_on_one_rank)[0] < ERROR["int8"]


@under_fsdp2
def steps_taken(hook):
    """With one inf, which lies in the first rank's shard and comes from the last."""
    model, taken = dictated(hook), []
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.amp.GradScaler("cpu", init_scale=2)
    optimizer.register_step_post_hook(lambda *_: taken.append(step))
    for step in range(3):
        gradients = gradients_on(dist.get_rank())
        gradients[0][0, 0] = math.inf if step == 1 and dist.get_rank() == dist.get_world_size() - 1 else 0
        optimizer.zero_grad()
        scaler.scale(model(gradients)).backward()
        scaler.step(optimizer)
        scaler.update()
    return taken


@parameterized.expand([("bf16", 2), ("int4", 3), ("int1", LAYOUTS[0])])
def test_an_overflow_on_one_rank_skips_the_step_on_all(hook, size):
    assert on_ranks(steps_taken, hook, size=size) == [[0, 2]] * count_of(size)


@under_fsdp2
def checked(hook, weights, dtype):
    check_hook(hook, weights, dtype, 101, replicas=1)


@parameterized.expand([("int8", "int8", torch.float16, 3), ("auto", "int8", torch.bfloat16, 2)])
def test_accumulation_clipping_tied_weights_and_mixed_precision(hook, weights, dtype, size):
    on_ranks(checked, hook, weights, dtype, size=size)


class Reentrant(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, *inputs):
        return checkpoint(self.block, *inputs, use_reentrant=True)


@under_fsdp2
def under_each_setting():
    results = []
    for settings in ({}, {"reshard_after_forward": False}, {"activation_checkpointing": True}, None):
        fields = fields_of("int4", weights="int8", exclude="blocks.0.up")
        accelerator, model, _ = prepared_net(fields, **settings or {})
        if settings is None:
            model.blocks = nn.ModuleList(map(Reentrant, model.blocks))
        model(batch(accelerator, 0)).backward()
        results.append(flat(gradient for gradient in whole_gradients(model) if gradient is not None))
        assert accelerator.comm_stats()["steps"] == 1
    return results


def test_resharding_and_activation_checkpointing_change_no_bit():
    first, *others = on_ranks(under_each_setting)[0]
    assert all(torch.equal(first, other) for other in others)


@under_fsdp2
def variance_left(hook):
    accelerator, model = prepared_by_hand(Dictated([torch.zeros(shape) for shape, *_ in PARAMETERS.values()]), hook)
    left = fit(model, adam_for(model), lambda weight: weight.detach().full_tensor())
    assert hook == "no" or accelerator.comm_stats()["compression_ratio"] > 1.3
    return left


@pytest.mark.slow
def test_uneven_gradients_learn_as_without_a_hook():
    plain = on_ranks(variance_left, "no")[0]
    assert plain.max() < 0.02
    for hook, codec in CODECS.items():
        excess = on_ranks(variance_left, hook)[0] - plain
        assert excess.max() < ALLOWED[codec.format.bits], (hook, dict(zip(PARAMETERS, excess.tolist())))


@under_fsdp2
def plans_after_many_layouts():
    model = dictated("int4")
    for step in range(1, 13):
        model(gradients_on(0, [bit for bit in range(4) if step >> bit & 1])).backward()
    return parameter_groups_of(model)[0].comms[0]._plan.cache_info().currsize


def test_plans_do_not_pile_up_when_the_unused_parameters_keep_changing():
    assert on_ranks(plans_after_many_layouts)[0] == 8
