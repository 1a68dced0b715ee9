"""`weights=int8` and `int4`, under which a sharded optimizer gathers each step's updates."""

import copy
import math

import pytest
import torch
from parameterized import parameterized
from torch.distributed.optim import ZeroRedundancyOptimizer

from ...config.setups import ON_CPUS, interview
from ...ranks import TWO_BY_TWO, messages, on_ranks
from ...training import (
    Dictated,
    accelerator_for,
    backward,
    flat,
    noise,
    own_gradients,
    relative_error,
    the_same_everywhere,
    weights_of,
)
from ..fsdp2.sharding import fields_of, prepared_net, under_fsdp2


SHAPES = [(40, 33), (7,), (64, 50), (1500,), (300, 200), (48, 48)]


def prepared(weights, way="shard_optimizer", dtype=torch.float32, optimizer_class=torch.optim.AdamW, **options):
    """The third parameter is transposed, and the last is in a group that learns nothing."""
    tensors = [noise(shape, index).to(dtype) / 50 for index, shape in enumerate(SHAPES)]
    tensors[2] = tensors[2].T.contiguous().T
    tensors[5][0] = -math.inf
    model, fields = Dictated(tensors), {"comm_state_option": {"weights": weights, **options}}
    *learning, resting = model.parameters()
    groups = [{"params": learning, "lr": 0.01}, {"params": [resting], "lr": 0.0}]
    if way == "zero":
        optimizer = ZeroRedundancyOptimizer(groups, optimizer_class)
    else:
        optimizer, fields = optimizer_class(groups), {**fields, way: True}
    accelerator = accelerator_for(fields)
    return accelerator, *accelerator.prepare(model, optimizer)


def take_steps(model, optimizer, steps):
    for step in steps:
        backward(model, [*own_gradients(step), noise(SHAPES[4], step), noise(SHAPES[5], step)])
        optimizer.step()


def movement(weights, **settings):
    accelerator, model, optimizer = prepared(weights, **settings)
    *start, resting = [parameter.detach().clone() for parameter in model.parameters()]
    take_steps(model, optimizer, range(3))
    *end, still_resting = model.parameters()
    assert torch.equal(resting, still_resting)
    return [new.detach().double() - old.double() for new, old in zip(end, start)], accelerator.comm_stats()


class OwnSGD(torch.optim.SGD):
    """Not known to be elementwise, so each parameter has one owner."""


@parameterized.expand(
    [
        ("int8", "int8", 2, {}, (0.001, 0.02)),
        ("int4_on_three", "int4", 3, {"way": "shard_gradients"}, (0.02, 0.25)),
        ("two_levels", "int4", TWO_BY_TWO, {}, (0.02, 0.25)),
        ("bfloat16", "int8", 2, {"dtype": torch.bfloat16}, (0.001, 0.02)),
        ("whole_parameters", "int4", 2, {"way": "zero", "optimizer_class": OwnSGD}, (0.02, 0.25)),
    ]
)
def test_ranks_stay_identical_and_the_error_is_a_share_of_the_update(_, weights, size, settings, bounds):
    exact = on_ranks(movement, "exact", size=size, **settings)[0][0]
    moved = the_same_everywhere([each for each, _ in on_ranks(movement, weights, size=size, **settings)])
    assert bounds[0] < relative_error(flat(moved), flat(exact)) < bounds[1]


@pytest.mark.parametrize("weights, share", [("int8", 0.65), ("int4", 0.59)])
def test_the_gathered_half_of_the_bytes_shrinks(weights, share):
    stats = on_ranks(movement, weights, way="shard_gradients")[0][1]
    assert stats["bytes_sent"] / stats["bytes_plain_ddp"] == pytest.approx(share, abs=0.03)


def test_an_excluded_weight_keeps_the_optimizers_bits():
    exact, moved = on_ranks(movement, "exact")[0][0], on_ranks(movement, "int4", exclude="weights.0")[0][0]
    assert torch.equal(moved[0], exact[0]) and not torch.equal(moved[4], exact[4])


def resumed_and_not():
    _, model, optimizer = prepared("int4")
    take_steps(model, optimizer, range(2))
    saved = copy.deepcopy(optimizer.state_dict())
    assert set(saved) == {"state", "param_groups"}
    _, resumed, its_optimizer = prepared("int4")
    resumed.load_state_dict(model.state_dict())
    its_optimizer.load_state_dict(saved)
    take_steps(model, optimizer, range(2, 4))
    take_steps(resumed, its_optimizer, range(2, 4))
    return torch.equal(weights_of(model), weights_of(resumed))


def test_a_resume_is_exact_with_no_new_state():
    assert on_ranks(resumed_and_not) == [True, True]


def said_at_prepare():
    with messages() as said:
        prepared("int8")
    return said


def test_the_start_up_line_names_it_and_nothing_warns():
    (line,) = on_ranks(said_at_prepare)[0]
    assert "its updates are gathered as int8" in line


def test_the_wizard_offers_it_for_a_sharded_optimizer(tmp_path):
    section, _ = interview(tmp_path, ON_CPUS, ("shard the optimizer", "yes"), ("gather the new weights", "int4"))
    assert section == {"ddp_shard_optimizer": True, "ddp_comm_state_option": {"weights": "int4"}}


@under_fsdp2
def refusal_under_fsdp2():
    with pytest.raises(ValueError, match="Under FSDP2, use `int8`"):
        prepared_net(fields_of("int4", weights="int4"))


def test_fsdp2_refuses_4_bit_weights():
    on_ranks(refusal_under_fsdp2)
