"""Whole gradients allow any use. Sharded ones allow a short list, and otherwise raise or give NaN."""

import copy
import math
import pickle

import numpy
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch import nn, optim

from ...ranks import on_ranks
from ...training import loss_on_batch, noise, relative_error, the_same_everywhere, weights_of
from .building import UNUSED, build


def assign(parameter, gradient):
    parameter.grad = gradient


def assign_data(tensor, data):
    tensor.data = data


def put(tensor, index, value):
    tensor[index] = value


def in_inference_mode(parameter):
    with torch.inference_mode():
        parameter.grad.mul_(2)


def zero_then_read(parameter):
    parameter.grad.zero_().add_(parameter.detach())
    parameter.grad.div_(parameter.grad.norm() + 1)


ON_THE_LIST = {
    "scale": lambda p: p.grad.data.mul_(0.5).div_(torch.tensor(3.0)),
    "scaled_copy": lambda p: assign(p, torch.tensor(0.5) * p.grad / 2),
    "fill": lambda p: p.grad.fill_(0) if p.dim() == 1 else None,
    "foreach": lambda p: torch._foreach_mul_([p.grad], 0.5),
    "clamp": lambda p: nn.utils.clip_grad_value_(p, 0.003, foreach=True),
    "clamp_above_zero": lambda p: p.grad.clamp_(min=0.001),
    "clamped_data": lambda p: assign_data(p.grad, p.grad.data.clamp(-0.003, 0.003)),
    "whole_data": lambda p: assign_data(p.grad, noise(p.shape, 0) / 100),
    "assign": lambda p: assign(p, 0.1 * p.detach()),
    "drop": lambda p: assign(p, None if p.dim() == 1 else p.grad),
    "inference_mode": in_inference_mode,
    "zero_then_read": zero_then_read,
    "look": lambda p: (f"{p.grad} {p.grad!r}", p.grad.shape, torch.zeros_like(p.grad).sum()),
}
FOR_WHOLE_GRADIENTS = {
    "clip_by_torch": lambda p: nn.utils.clip_grad_norm_(p, 0.01),
    "centre": lambda p: p.grad.sub_(p.grad.mean()),
    "update_by_hand": lambda p: p.data.sub_(p.grad.flip(0)),
}
EDITS = ON_THE_LIST | FOR_WHOLE_GRADIENTS


def train_with_edit(way, name, feature):
    """The edit follows each synchronised backward, so a second one also adds to what it left."""
    accelerator, model, optimizer, _ = build(way, "sgd", feature)
    start = weights_of(model)
    for step in range(6):
        accelerator.backward(loss_on_batch(model, step))
        for parameter in model.parameters():
            if parameter.grad is not None:
                EDITS[name](parameter)
        if step % 3:
            optimizer.step()
            optimizer.zero_grad(set_to_none=step < 3)
    return weights_of(model) - start


@parameterized.expand(
    [("shard_gradients", name, {}) for name in ON_THE_LIST]
    + [("shard_optimizer", name, {}) for name in FOR_WHOLE_GRADIENTS]
    + [
        ("shard_gradients", name, feature)
        for name in ("clamp", "assign")
        for feature in (UNUSED, {"ddp": {"gradient_as_bucket_view": True}})
    ]
)
def test_an_allowed_edit_gives_plain_ddps_weights(way, name, feature):
    moved = the_same_everywhere(on_ranks(train_with_edit, way, name, feature, size=3))
    assert relative_error(moved, on_ranks(train_with_edit, "plain", name, feature, size=3)[0]) < 1e-4


def copy_in_backward(parameter):
    leaf = torch.ones(1, requires_grad=True)
    leaf.register_hook(lambda _: torch.empty_like(parameter).copy_(parameter.grad)[0, :1])
    leaf.backward()


WRONG = {
    "isnan": lambda p: p.grad.isnan(),
    "isfinite": lambda p: torch.isfinite(p.grad.data),
    "view": lambda p: p.grad.view(-1),
    "copy": lambda p: copy.deepcopy(p.grad),
    "rows": lambda p: put(p.grad, 0, 0),
    "mask": lambda p: p.grad.mul_(p.detach() > 0),
    "square": lambda p: p.grad * p.grad,
    "decay": lambda p: p.grad.add_(p.detach(), alpha=0.1),
    "rounded_division": lambda p: p.grad.div_(2, rounding_mode="floor"),
    "clip_by_torch": lambda p: nn.utils.clip_grad_norm_(p, 1.0),
    "clip_by_foreach": lambda p: nn.utils.clip_grad_norm_(p, 1.0, foreach=True),
    "unprepared_step": lambda p: optim.SGD([p]).step(),
    "unprepared_foreach_step": lambda p: optim.SGD([p], foreach=True).step(),
    "unprepared_fused_step": lambda p: optim.SGD([p], fused=True).step(),
    "copy_in_a_hook": copy_in_backward,
    "all_reduce": lambda p: dist.all_reduce(p.grad),
    "sum": lambda p: p.grad.pow(2).sum(),
    "norm_of_scaled": lambda p: (2 * p.grad.detach()).norm(),
    "foreach_norm": lambda p: torch._foreach_norm([p.grad]),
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
    "update": lambda p: p.data.sub_(0.1 * p.grad),
    "update_data": lambda p: assign_data(p, p.data * 0.99 - 0.1 * p.grad),
    "update_in_a_copy": lambda p: assign_data(p, p.grad.mul(-0.1).add_(p.data)),
    "safetensors": lambda p: safetensors.torch.save({"gradient": p.grad}),
    "foreach_update": lambda p: torch._foreach_add_([p.data], [p.grad]),
    "stash": lambda p: torch.empty_like(p).copy_(p.grad),
    "out": lambda p: torch.mul(p.grad, 2, out=torch.empty_like(p.data)),
    "broadcast": lambda p: dist.broadcast(p.grad, 0),
    "all_gather": lambda p: dist.all_gather([torch.empty_like(p.data)] * 2, p.grad),
}


def refuse_all():
    accelerator, model, _, _ = build("shard_gradients")
    accelerator.backward(loss_on_batch(model, 0))
    before, accepted = weights_of(model), []
    for name, use in WRONG.items():
        try:
            use(model.module[0].weight)
            accepted.append(name)
        except RuntimeError as error:
            assert "shard_gradients" in str(error), name
    assert torch.equal(weights_of(model), before)
    return accepted


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_every_route_to_other_ranks_values_is_refused():
    assert on_ranks(refuse_all) == [[], []]


def after_an_overflow(way, clamps):
    """The overflow is in one rank's shard alone."""
    accelerator, model, optimizer, _ = build(way, "sgd", {"scaler": True})
    model.module[0].weight.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(69), math.inf))
    accelerator.backward(loss_on_batch(model, 0))
    if clamps:
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
    optimizer.step()
    assert optimizer.step_was_skipped != clamps
    return weights_of(model)


@parameterized.expand([(False,), (True,)])
def test_every_rank_skips_an_overflow_unless_clamping_has_mended_it(clamps):
    results = [
        the_same_everywhere(on_ranks(after_an_overflow, way, clamps, size=3)) for way in ("shard_gradients", "plain")
    ]
    assert relative_error(*results) < 1e-6


def norms_by_raw_routes(strided):
    accelerator, model, optimizer, _ = build("shard_gradients", "sgd")
    weight = model.module[0].weight
    weight.grad = earlier = torch.empty_strided(weight.shape, (1, len(weight)) if strided else weight.stride()).zero_()
    accelerator.backward(loss_on_batch(model, 0))
    assign_data(other := torch.empty(0), weight.grad)
    return torch.stack([earlier.norm(), other.norm()])


@parameterized.expand([(False,), (True,)])
def test_routes_that_torch_hides_from_the_guard_give_nan(strided):
    assert torch.cat(on_ranks(norms_by_raw_routes, strided)).isnan().all()


def read_a_cached_gradient():
    accelerator, model, optimizer, _ = build("shard_gradients", "sgd")
    accelerator.backward(loss_on_batch(model, 0))
    cached = model.module[0].weight.grad
    optimizer.zero_grad(set_to_none=False)
    assert cached.norm() == 0
    accelerator.backward(loss_on_batch(model, 1))
    with pytest.raises(RuntimeError, match="shard_gradients"):
        cached.norm()


def test_a_gradient_that_the_loop_holds_stays_guarded():
    on_ranks(read_a_cached_gradient)


def misplace(how):
    accelerator, model, optimizer, _ = build("shard_gradients", "sgd")
    weight = model.module[0].weight
    if how == "buffer":
        weight.grad = torch.zeros(2, *weight.shape)[1]
    with pytest.raises(RuntimeError, match="shard_gradients"):
        accelerator.backward(loss_on_batch(model, 0))
        if how == "swapped":
            model.module[3].weight.grad = model.module[3].bias.grad
        elif how == "unaveraged":
            with accelerator.no_sync(model):
                accelerator.backward(loss_on_batch(model, 1))
            weight.grad.clamp_(-1, 1)
            pytest.fail("a sum of a shard and a local gradient was clamped")
        optimizer.step()


@parameterized.expand(["buffer", "swapped", "unaveraged"])
def test_shards_in_the_wrong_place_are_refused(how):
    on_ranks(misplace, how)


def compiled_with_gradients_in_place(way):
    accelerator, model, optimizer, _ = build(way, "sgd", {"ddp": {"bucket_cap_mb": None}})
    for step in range(2):
        torch._dynamo.reset()
        accelerator.backward(loss_on_batch(torch.compile(model, backend="eager"), step))
        model.cpu().float()
    optimizer.step()
    return weights_of(model)


def test_a_model_with_sharded_gradients_compiles_and_moves():
    results = [on_ranks(compiled_with_gradients_in_place, way)[0] for way in ("shard_gradients", "plain")]
    assert relative_error(*results) < 1e-6
