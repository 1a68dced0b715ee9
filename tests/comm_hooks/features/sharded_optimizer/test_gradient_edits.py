"""Whatever a loop does with a sharded gradient gives plain DDP's weights, or an error that names the cause."""

import copy
import math
import pickle

import numpy
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch import nn

from ...ranks import on_ranks
from ...training import loss_on_batch, noise, relative_error, the_same_everywhere, weights_of
from .building import SEES_ALL_REDUCE, UNUSED, build


def assign(parameter, gradient):
    parameter.grad = gradient


def assign_data(tensor, data):
    tensor.data = data


def put(tensor, index, value):
    tensor[index] = value


def scale_first_rows(parameter):
    parameter.grad[:5] *= 3
    parameter.grad[[7, 9]] *= 0.5


def through_a_flat_copy(parameter):
    halves = torch.cat([half.reshape(-1) for half in parameter.grad.chunk(2)]).double().mul(2).float()
    parameter.grad = halves.view_as(parameter)


def sum_and_divide(parameter):
    dist.all_reduce(parameter.grad, async_op=True).wait()
    parameter.grad /= dist.get_world_size()


def in_inference_mode(parameter):
    with torch.inference_mode():
        parameter.grad.flatten().mul_(2)


def zero_then_read(parameter):
    parameter.grad.zero_().add_(parameter.detach())
    parameter.grad.div_(parameter.grad.norm() + 1)


RIGHT = {
    "scale": lambda p: p.grad.data.mul_(0.5).div_(torch.tensor(3.0)),
    "foreach": lambda p: torch._foreach_mul_([p.grad], 0.5),
    "clamp": lambda p: nn.utils.clip_grad_value_(p, 0.003),
    "clamp_above_zero": lambda p: p.grad.clamp_(min=0.001),
    "sign": lambda p: assign(p, p.grad.sign() / 100),
    "decay": lambda p: p.grad.add_(p.detach(), alpha=0.1),
    "noise": lambda p: p.grad.add_(noise(p.shape, 0), alpha=0.01),
    "mask": lambda p: assign_data(p.grad, p.grad.data * (noise(p.shape, 0) > 0)),
    "whole_data": lambda p: assign_data(p.grad, noise(p.shape, 0) / 100),
    "threshold": lambda p: put(p.grad, p.grad.abs() < 0.002, 0),
    "rows": lambda p: put(p.grad.data, [0, 3], p.grad.data[[0, 3]].fill_(0)),
    "scale_rows": scale_first_rows,
    "assign": lambda p: assign(p, 0.1 * p.detach()),
    "drop": lambda p: assign(p, None if p.dim() == 1 else p.grad),
    "copy_back": lambda p: p.grad.copy_(copy.deepcopy(p.grad).cpu() * 2),
    "flat_copy": through_a_flat_copy,
    "all_reduce": sum_and_divide,
    "inference_mode": in_inference_mode,
    "zero_then_read": zero_then_read,
    "look": lambda p: (f"{p.grad} {p.grad[0]!r}", p.grad.isfinite().all().item(), torch.zeros_like(p.grad).sum()),
}


def train_with_edit(way, name, feature):
    """The edit follows each synchronised backward, so a second one also adds to what it left."""
    accelerator, model, optimizer, _ = build(way, "sgd", feature)
    start = weights_of(model)
    for step in range(6):
        accelerator.backward(loss_on_batch(model, step))
        for parameter in model.parameters():
            if parameter.grad is not None:
                RIGHT[name](parameter)
        if step % 3:
            optimizer.step()
            optimizer.zero_grad(set_to_none=step < 3)
    return weights_of(model) - start


@parameterized.expand(
    [(name, {}) for name in RIGHT if SEES_ALL_REDUCE or name != "all_reduce"]
    + [
        (name, feature)
        for name in ("decay", "assign")
        for feature in (UNUSED, {"ddp": {"gradient_as_bucket_view": True}})
    ]
)
def test_an_edit_value_by_value_gives_plain_ddps_weights(name, feature):
    moved = the_same_everywhere(on_ranks(train_with_edit, "flag", name, feature, size=3))
    assert relative_error(moved, on_ranks(train_with_edit, "plain", name, feature, size=3)[0]) < 1e-4


WRONG = {
    "sum": lambda p: p.grad.pow(2).sum(),
    "norm_of_copy": lambda p: p.grad.detach().clone().double().view(-1).norm(),
    "norm_of_all": lambda p: torch.cat([p.grad.flatten()] * 2).norm(),
    "foreach_norm": lambda p: torch._foreach_norm([p.grad]),
    "item": lambda p: p.grad[0, 0].item(),
    "any": lambda p: (p.grad > 1).any(),
    "equal": lambda p: torch.equal(p.grad, p),
    "numpy": lambda p: p.grad.cpu().numpy(),
    "asarray": lambda p: numpy.asarray(p.grad),
    "dlpack": lambda p: torch.from_dlpack(p.grad),
    "tolist": lambda p: p.grad.tolist(),
    "pickle": lambda p: pickle.dumps(p.grad),
    "constructor": lambda p: torch.tensor(p.grad).mean(),
    "as_tensor": lambda p: torch.as_tensor(p.grad, dtype=torch.float64).mean(),
    "parameter": lambda p: nn.Parameter(p.grad).mean(),
    "matmul": lambda p: p.grad @ p.detach().T,
    "transposed": lambda p: p.grad[24:48] + p.grad[24:48].T,
    "shuffled": lambda p: p.grad.copy_(p.grad.flip(0)),
    "update": lambda p: p.data.sub_(0.1 * p.grad),
    "update_data": lambda p: assign_data(p, p.data * 0.99 - 0.1 * p.grad),
    "update_by_factor": lambda p: assign_data(p, p.data * (1 - p.grad)),
    "update_in_a_copy": lambda p: assign_data(p, p.grad.mul(-0.1).add_(p.data)),
    "update_by_sign": lambda p: assign_data(p, torch.where(p.grad > 0, p.data - 0.1, p.data + 0.1)),
    "safetensors": lambda p: safetensors.torch.save({"gradient": p.grad}),
    "foreach_update": lambda p: torch._foreach_add_([p.data], [p.grad]),
    "stash": lambda p: torch.empty_like(p).copy_(p.grad),
    "stash_by_index": lambda p: put(torch.empty_like(p), [0], p.grad[[0]]),
    "out": lambda p: torch.mul(p.grad, 2, out=torch.empty_like(p.data)),
    "broadcast": lambda p: dist.broadcast(p.grad, 0),
    "all_gather": lambda p: dist.all_gather([torch.empty_like(p.data)] * 2, p.grad),
    "weighted_all_reduce": lambda p: dist.all_reduce(p.grad * dist.get_rank()),
}


def refuse_all():
    accelerator, model, _, _ = build("flag")
    accelerator.backward(loss_on_batch(model, 0))
    before, accepted = weights_of(model), []
    for name, use in WRONG.items():
        try:
            use(model.module[0].weight)
            accepted.append(name)
        except RuntimeError as error:
            assert "sharded optimizer" in str(error), name
    assert torch.equal(weights_of(model), before)
    return accepted


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_every_route_to_other_ranks_values_is_refused():
    assert on_ranks(refuse_all) == [[], []]


def after_an_overflow(way):
    accelerator, model, optimizer, _ = build(way, "sgd")
    weight = model.module[0].weight
    weight.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(69), math.inf))
    accelerator.backward(loss_on_batch(model, 0))
    assert weight.grad.isinf().any() and not torch.isfinite(weight.grad.data).all()
    assert not weight.grad.isnan().any()
    accelerator.clip_grad_value_(model.parameters(), 0.01)
    assert weight.grad.isfinite().all()
    optimizer.step()
    return weights_of(model)


def test_every_rank_sees_an_overflow_and_clamping_mends_it():
    assert relative_error(*(on_ranks(after_an_overflow, way, size=3)[0] for way in ("flag", "plain"))) < 1e-6


def skips_after_masking():
    """The rows that are zeroed hold the flags of the other ranks, but not the overflow."""
    accelerator, model, optimizer, _ = build("flag", "sgd", {"scaler": True})
    weight = model.module[0].weight
    weight.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(30), math.nan))
    accelerator.backward(loss_on_batch(model, 0))
    weight.grad[[0, 69]] = 0
    with pytest.raises(RuntimeError, match="part of a gradient"):
        weight.grad[30].isnan()
    seen = weight.grad.isnan().any().item()
    optimizer.step()
    return seen, optimizer.step_was_skipped


def test_masking_hides_an_overflow_from_no_rank():
    assert on_ranks(skips_after_masking, size=3) == [(True, True)] * 3


def read_a_cached_gradient():
    accelerator, model, optimizer, _ = build("flag", "sgd")
    accelerator.backward(loss_on_batch(model, 0))
    cached = model.module[0].weight.grad
    optimizer.zero_grad(set_to_none=False)
    assert cached.norm() == 0
    accelerator.backward(loss_on_batch(model, 1))
    with pytest.raises(RuntimeError, match="sharded optimizer"):
        cached.norm()


def test_a_gradient_that_the_loop_holds_stays_guarded():
    on_ranks(read_a_cached_gradient)


def misplace(how):
    accelerator, model, optimizer, _ = build("flag", "sgd")
    weight = model.module[0].weight
    if how == "buffer":
        weight.grad = torch.zeros(2, *weight.shape)[1]
    with pytest.raises(RuntimeError, match="sharded optimizer"):
        accelerator.backward(loss_on_batch(model, 0))
        if how == "flipped":
            weight.grad = weight.grad.flip(0)
        elif how == "unaveraged":
            with accelerator.no_sync(model):
                accelerator.backward(loss_on_batch(model, 1))
            weight.grad.clamp_(-1, 1)
            pytest.fail("a sum of a slice and a local gradient was clamped")
        optimizer.step()


@parameterized.expand(["buffer", "flipped", "unaveraged"])
def test_slices_in_the_wrong_place_are_refused(how):
    on_ranks(misplace, how)


def compiled_with_gradients_in_place(way):
    accelerator, model, optimizer, _ = build(way, "sgd", {"ddp": {"bucket_cap_mb": None}})
    for step in range(2):
        torch._dynamo.reset()
        accelerator.backward(loss_on_batch(torch.compile(model, backend="eager"), step))
        model.cpu().float()
    optimizer.step()
    return weights_of(model)


def test_a_model_with_sliced_gradients_compiles_and_moves():
    results = [on_ranks(compiled_with_gradients_in_place, way)[0] for way in ("flag", "plain")]
    assert relative_error(*results) < 1e-6
