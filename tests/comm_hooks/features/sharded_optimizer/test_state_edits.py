"""A loop that edits a sharded optimizer's state or parameters gets the plain optimizer's result, or a clear error."""

import dataclasses
import time
from collections import defaultdict
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer

from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.comm_hooks.runtime import state_server

from ...models import Awkward
from ...ranks import on_ranks
from ...training import (
    accelerator_for,
    fields_for,
    flat,
    loss_on_batch,
    mlp,
    noise,
    relative_error,
    residual_of,
    train,
    weights_of,
)
from .building import OPTIMIZERS, build


def each(edit):
    return lambda optimizer: [edit(optimizer.state[p], p) for p in list(optimizer.state)]


def offload(state, parameter):
    state["exp_avg"] = state["exp_avg"].to("cpu", copy=True)
    state["exp_avg_sq"].data = state["exp_avg_sq"].data.double().float()


EDITS = {
    "clear": lambda optimizer: optimizer.state.clear(),
    "replace": lambda optimizer: setattr(optimizer, "state", defaultdict(dict)),
    "forget_one": lambda optimizer: optimizer.state.pop(optimizer.param_groups[0]["params"][0]),
    "zero": each(lambda state, p: (state["exp_avg"].zero_(), state["step"].fill_(1))),
    "zeros_like_state": each(lambda state, p: state.update(exp_avg=torch.zeros_like(state["exp_avg"]))),
    "assign": each(lambda state, p: state.update(exp_avg=noise(p.shape, 0).to(p.dtype) / 100)),
    "mask": each(lambda state, p: state["exp_avg"].data.mul_(noise(p.shape[-1:], 0) > 0)),
    "combine": each(lambda state, p: state.update(exp_avg=state["exp_avg"] * state["exp_avg_sq"].sqrt())),
    "foreach": each(lambda state, p: torch._foreach_mul_([state["exp_avg"], state["exp_avg_sq"]], 0.5)),
    "offload": each(offload),
    "own_key": each(lambda state, p: state.update(slow=state.get("slow", 0) + p.detach())),
}


def all_state(optimizer):
    state = optimizer.state_dict()["state"]
    return flat([torch.ones(1), *(state[index][name] for index in sorted(state) for name in sorted(state[index]))])


def train_with_edits(way, name):
    """The main rank saves alone: after its edit while the others lag, and before its edit while they are ahead."""
    accelerator, model, optimizer, _ = build(way, "adam", {"model": Awkward if name == "zero" else mlp})
    saved = []
    for main_is_ahead in (True, False):
        train(accelerator, model, optimizer, range(2))
        if accelerator.is_main_process != main_is_ahead:
            time.sleep(0.05)
        if accelerator.is_main_process and not main_is_ahead:
            saved.append(all_state(optimizer))
        EDITS[name](optimizer)
        if accelerator.is_main_process:
            saved.append(all_state(optimizer))
    train(accelerator, model, optimizer, range(2))
    optimizer.load_state_dict(optimizer.state_dict())
    EDITS[name](optimizer)
    return weights_of(model), all_state(optimizer), *saved


@parameterized.expand(EDITS)
def test_an_edit_of_the_state_trains_and_saves_as_unsharded(name):
    for pair in zip(*(on_ranks(train_with_edits, way, name)[0] for way in ("shard_optimizer", "plain")), strict=True):
        assert relative_error(*pair) < 1e-5


@patch.object(state_server, "_CATCH_UP_SECONDS", 0.1)
def misuse_state():
    accelerator, model, optimizer, _ = build("shard_gradients", "adam")
    train(accelerator, model, optimizer, range(1))
    weight = model.module[0].weight
    state = optimizer.state[weight]
    for use in (lambda m: m[0].zero_(), torch.norm, weight.data.copy_, torch.Tensor.tolist, torch.rand_like):
        with pytest.raises(RuntimeError, match="sharded"):
            use(state["exp_avg"])
    optimizer.state_dict()["state"][0]["exp_avg"].zero_()
    with pytest.raises(RuntimeError, match="state dict is a copy"):
        optimizer.step()
    for _ in range(1 + dist.get_rank()):
        state["exp_avg"].mul_(2)
    dist.barrier()
    with pytest.raises(RuntimeError, match=["rank 1 .* further edits", "rank 0 has not made"][dist.get_rank()]):
        optimizer.state_dict()
    dist.barrier()
    state["exp_avg"] = torch.zeros(3)
    with pytest.raises(ValueError, match="sharded"):
        train(accelerator, model, optimizer, range(1))

    accelerator, model, optimizer, _ = build("shard_gradients", "Adafactor")
    train(accelerator, model, optimizer, range(1))
    with pytest.raises(RuntimeError, match="another rank holds"):
        [optimizer.state[parameter]["step"] for parameter in model.parameters()]


def test_what_needs_the_whole_state_is_refused():
    on_ranks(misuse_state)


def shapes_of_all_state():
    options = {"SGD": {"momentum": 0.9}, "Adam": {"amsgrad": True}, "RMSprop": {"centered": True, "momentum": 0.9}}
    for optimizer_class in {optimizer_class for optimizer_class, _ in OPTIMIZERS.values()} - {optim.Adafactor}:
        yield optimizer_class, options.get(optimizer_class.__name__, {})


def state_is_whole():
    for optimizer_class, arguments in sorted(shapes_of_all_state(), key=str):
        accelerator, model = accelerator_for({"shard_optimizer": True}), nn.Linear(24, 24, bias=False)
        model, optimizer = accelerator.prepare(model, optimizer_class(model.parameters(), **arguments))
        train(accelerator, model, optimizer, range(2))
        assert {value.shape for value in optimizer.state_dict()["state"][0].values()} - {()} == {(24, 24)}


def test_every_tensor_of_every_sliced_optimizer_is_saved_whole():
    on_ranks(state_is_whole)


def transpose_in_memory(model):
    model[2].weight.data = model[2].weight.data.T.contiguous().T


def new_storage(model):
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), model.parameters())


def train_across_a_change(fields, change, when):
    accelerator, model = accelerator_for(fields), mlp()
    model, optimizer = accelerator.prepare(model, optim.SGD(model.parameters(), 0.1, 0.9))
    start = weights_of(model)
    for step in range(4):
        if step == when:
            change(model.module)
        accelerator.backward(loss_on_batch(model, step))
        if step:
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    return weights_of(model) - start


@pytest.mark.parametrize("change, when", [*((transpose_in_memory, when) for when in range(3)), (new_storage, 1)])
@pytest.mark.parametrize("in_buckets", [False, True])
@pytest.mark.parametrize("fields", [{"shard_gradients": True}, {"comm_hook": "fp16"}])
def test_a_new_layout_or_storage_works_wherever_plain_ddp_gets_it_right(fields, in_buckets, change, when):
    views, unchanged = {"gradient_as_bucket_view": in_buckets}, on_ranks(train_across_a_change, {}, change, None)[0]
    if relative_error(on_ranks(train_across_a_change, views, change, when)[0], unchanged) < 1e-5:
        moved = on_ranks(train_across_a_change, {**fields, **views}, change, when)[0]
        assert relative_error(moved, unchanged) < (1e-3 if "comm_hook" in fields else 1e-5)
    else:
        on_ranks(refuse_a_change, fields, change, when)


def refuse_a_change(*arguments):
    with pytest.raises(RuntimeError, match="layout has changed"):
        train_across_a_change(*arguments)


def conserved_across_a_new_layout():
    accelerator, model = accelerator_for(fields_for("power_sgd")), mlp()
    model, optimizer = accelerator.prepare(model, optim.SGD(model.parameters(), lr=0))
    exact, sent = 0, 0
    for step in range(3):
        own = flat(torch.autograd.grad(loss_on_batch(model.module, step), list(model.parameters())))
        exact += accelerator.reduce(own, "mean")
        accelerator.backward(loss_on_batch(model, step))
        sent += flat(parameter.grad for parameter in model.parameters())
        optimizer.step()
        optimizer.zero_grad()
        if step == 0:
            transpose_in_memory(model.module)
    return relative_error(sent + residual_of(optimizer), exact)


def test_a_residual_follows_a_new_layout():
    assert on_ranks(conserved_across_a_new_layout)[0] < 1e-5


def step_on_own_gradients(name, how):
    accelerator, model, optimizer, _ = build("shard_gradients" if name == "sgd" else "shard_optimizer", name)
    train(accelerator, model, optimizer, range(how != "unwrapped"))
    layers, dtype = model.module, torch.float64 if how == "dtype" else torch.float32
    if how == "tied":
        layers[3].weight.data = layers[3].bias.data
    model.to(dtype)
    accelerator.backward(loss_on_batch(layers if how == "unwrapped" else model, 0, dtype))
    with pytest.raises(RuntimeError, match="sharded optimizer"):
        optimizer.step()


@parameterized.expand([(name, how) for name in ("sgd", "Adafactor") for how in ("dtype", "unwrapped", "tied")])
def test_a_step_that_ddp_has_not_prepared_is_refused(name, how):
    on_ranks(step_on_own_gradients, name, how)


def averaged_by_hand(way):
    accelerator, model, optimizer, _ = build(way, "sgd")
    for step in range(4):
        accelerator.backward(loss_on_batch(model if step < 2 else model.module, step))
        for parameter in model.parameters():
            parameter.grad = accelerator.reduce(parameter.grad, "mean")
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def test_gradients_may_be_averaged_by_hand():
    assert relative_error(*(on_ranks(averaged_by_hand, way)[0] for way in ("shard_optimizer", "plain"))) < 1e-6


@dataclasses.dataclass
class OnGroup(DistributedDataParallelKwargs):
    process_group: object = None


def in_two_groups():
    group, results = dist.new_subgroups(2)[0], []
    for shards, order in ((False, 1), (True, 1), (True, -1)):
        accelerator = Accelerator(cpu=True, kwargs_handlers=[OnGroup(process_group=group, shard_gradients=shards)])
        model = mlp()
        model, optimizer = accelerator.prepare(*[model, optim.Adam(model.parameters())][::order])[::order]
        train(accelerator, model, optimizer, range(2))
        results.append(torch.cat([weights_of(model), all_state(optimizer)]))
    model = mlp()
    with pytest.raises(ValueError, match="sharded over ranks"):
        accelerator.prepare(model, ZeroRedundancyOptimizer(model.parameters(), optim.SGD))
    return max(relative_error(result, results[0]) for result in results)


def test_the_optimizer_is_sharded_over_ddps_own_group():
    assert max(on_ranks(in_two_groups, size=4)) < 1e-6


class Particular(optim.Optimizer):
    boost = 1.0

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr})
        self.steps = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.steps += 1
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.1 * self.boost / self.steps * parameter.grad

    def zero_grad(self, set_to_none=True):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.mul_(0.5)

    def eval(self):
        pass


class Overriding(ZeroRedundancyOptimizer):
    def step(self, closure=None):
        return super().step(closure)


def with_own_names(zero):
    accelerator, model = accelerator_for({}), mlp()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), Particular) if zero else Particular(model.parameters())
    model, prepared = accelerator.prepare(model, optimizer)
    train(accelerator, model, prepared, range(2))
    optimizer.boost *= optimizer.steps
    optimizer.steps = 5
    train(accelerator, model, prepared, range(2))
    if zero:
        with pytest.raises(RuntimeError, match="`Particular.eval` cannot run on a sharded"):
            prepared.eval()
        with pytest.raises(ValueError, match="overrides `step`"):
            accelerator.prepare(Overriding(model.parameters(), optim.SGD))
    return weights_of(model) * optimizer.steps


def test_an_optimizers_own_attributes_work_and_its_own_methods_are_refused():
    assert relative_error(*(on_ranks(with_own_names, zero)[0] for zero in (True, False))) < 1e-6
