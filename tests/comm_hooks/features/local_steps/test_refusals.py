"""Optimizers and loops that cannot work with local steps are refused on every rank, within three steps."""

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from accelerate.comm_hooks import attach
from accelerate.local_sgd import LocalSGD

from ...ranks import messages, on_ranks
from ...training import accelerator_for, loss_on_batch, mlp, relative_error, train, weights_of
from .replicas import local, prepared


class InPlace(torch.optim.Optimizer):
    """Plain SGD, in a class that is not torch's."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.copies, self.steps = {}, 0

    @torch.no_grad()
    def step(self, closure=None):
        self.steps += 1
        for parameter in self.param_groups[0]["params"]:
            self.update(parameter, -self.defaults["lr"] * parameter.grad)

    def update(self, parameter, change):
        parameter += change


class MasterWeights(InPlace):
    def update(self, parameter, change):
        parameter.copy_(self.copies.setdefault(parameter, parameter.double()).add_(change))


class ScheduleFree(InPlace):
    def update(self, parameter, change):
        parameter.lerp_(self.copies.setdefault(parameter, parameter.clone()).add_(change), 1 / self.steps)


class WithModes(InPlace):
    def eval(self):
        """As a schedule-free optimizer has, which erases too little of a nudge late in a run."""


class DualAveraging(InPlace):
    """Moves a tenth of the way to a point of its own, as MADGRAD does."""

    def update(self, parameter, change):
        parameter.lerp_(self.copies.setdefault(parameter, parameter.clone()).add_(change), 0.1)


class FirstRankUpdates(InPlace):
    """Shares its update with the other ranks, as distributed Muon does."""

    def update(self, parameter, change):
        dist.broadcast(change, 0)
        parameter += change


def stepping(optimizer_class):
    return lambda fields: train(*prepared(fields, optimizer_class=optimizer_class), range(3))


def zero(parameters, lr):
    return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=lr)


def zero_unprepared(fields):
    accelerator, model, _ = prepared(fields)
    train(accelerator, model, zero(model.parameters(), 0.1), range(1))


def by_hand(fields, first=0):
    """The parameters before `first` have an optimizer."""
    parameters = list((model := accelerator_for(fields).prepare(mlp())).parameters())
    optimizer = torch.optim.SGD(parameters[:first] or mlp().parameters(), 0.1)
    for step in range(3):
        loss_on_batch(model, step).backward()
        optimizer.step()
        for parameter in parameters[first:]:
            parameter.data -= 0.1 * parameter.grad
        model.zero_grad()


def with_masters_outside(fields):
    handle = attach(model := DistributedDataParallel(mlp()), **fields)
    optimizer = torch.optim.SGD(masters := list(mlp().parameters()), 0.1)
    for step in range(3):
        loss_on_batch(model, step).backward()
        for master, parameter in zip(masters, model.parameters()):
            master.grad, parameter.grad = parameter.grad, None
        optimizer.step()
        for master, parameter in zip(masters, model.parameters()):
            parameter.data.copy_(master)
        handle.step()


def joining(fields):
    accelerator, model, optimizer = prepared(fields)
    with accelerator.join_uneven_inputs([model], even_batches=False):
        train(accelerator, model, optimizer, range(1))


def calling_forward(fields):
    accelerator, model, optimizer = prepared(fields)
    with torch.no_grad():
        loss_on_batch(model, 0)
    train(accelerator, model.forward, optimizer, range(1))


def under_fsdp2(fields):
    attach(fully_shard(mlp(), mesh=dist.init_device_mesh("cpu", (2,))), **fields)


def with_masters_that_start_at_zero(fields):
    """As LoRA under a warm-up has, after a first step at a rate of zero."""
    torch.nn.init.zeros_((module := mlp())[2].weight)
    train(*prepared(fields, module, MasterWeights, rate=0), range(3))


def sharing_a_layer(fields):
    accelerator, first, second = accelerator_for(fields), mlp(), mlp()
    second[0] = first[0]
    first, second = accelerator.prepare(first, second)
    (loss_on_batch(first, 0) + loss_on_batch(second, 0)).backward()


SCRIPTS = {
    "masters_at_zero": (with_masters_that_start_at_zero, "its own copy of the weights"),
    "master_weights": (stepping(MasterWeights), "its own copy of the weights"),
    "schedule_free": (stepping(ScheduleFree), "its own copy of the weights"),
    "with_modes": (stepping(WithModes), "its own copy of the weights"),
    "dual_averaging": (stepping(DualAveraging), "its own copy of the weights"),
    "communicating": (stepping(FirstRankUpdates), "whose ranks communicate"),
    "sharing_a_layer": (sharing_a_layer, "share parameters"),
    "zero": (stepping(zero), "Use a plain optimizer"),
    "zero_unprepared": (zero_unprepared, "Use a plain optimizer"),
    "lbfgs": (stepping(torch.optim.LBFGS), "Use a plain optimizer"),
    "by_hand": (by_hand, "`handle.step()`"),
    "partly_by_hand": (lambda fields: by_hand(fields, first=5), "updated by hand"),
    "masters_outside": (with_masters_outside, "copied from master weights"),
    "joining": (joining, "join_uneven_inputs"),
    "forward": (calling_forward, "Call `model(...)`"),
    "fsdp2": (under_fsdp2, "DDP only"),
    "local_sgd": (lambda fields: LocalSGD(*prepared(fields)[:2], 4), "Remove `LocalSGD`"),
}


def error_of(name, start):
    with pytest.raises(ValueError, match="sync_every") as caught:
        SCRIPTS[name][0](local(start_localSGD_iter=start))
    return str(caught.value)


@parameterized.expand([(name, start) for name in SCRIPTS for start in (0, "auto")])
def test_every_rank_refuses_the_script(name, start):
    assert all(SCRIPTS[name][1] in error for error in on_ranks(error_of, name, start))


def with_rounded_passes(fields, steps, first=0):
    """Quantization-aware training by hand: passes from `first` on see rounded weights, the optimizer exact ones."""
    accelerator, model, optimizer = prepared(fields, rate=1e-4)
    with messages() as said:
        for step in range(steps):
            copies = {parameter: parameter.data.clone() for parameter in model.parameters() if step >= first}
            for parameter in copies:
                parameter.data.mul_(64).round_().div_(64)
            loss_on_batch(model, step).backward()
            for parameter, exact in copies.items():
                parameter.data.copy_(exact)
            optimizer.step()
            optimizer.zero_grad()
    return weights_of(model), said


def refusal_of_rounded_passes(start, steps, first=0):
    with pytest.raises(ValueError, match="sync_every.*restores them after the backward pass"):
        with_rounded_passes(local(start_localSGD_iter=start), steps, first)


@pytest.mark.parametrize("start", [0, 5])
def test_a_loop_that_restores_the_weights_is_refused_within_three_local_steps(start):
    on_ranks(refusal_of_rounded_passes, start, start + 3)


@pytest.mark.parametrize("start", [0, "auto"])
def test_a_loop_that_begins_to_restore_them_later_is_refused_within_256_steps(start):
    on_ranks(refusal_of_rounded_passes, start, 50 + 256, 50)


def test_by_default_such_a_loop_stays_ordinary_ddp_and_is_told_why():
    weights, (warning,) = on_ranks(with_rounded_passes, local(start_localSGD_iter="auto"), 40)[0]
    assert "takes no local steps" in warning
    assert torch.equal(weights, on_ranks(with_rounded_passes, {"comm_hook": "int4"}, 40)[0][0])


def moved_under(optimizer_class):
    accelerator, model, optimizer = prepared(local("no"), optimizer_class=optimizer_class, rate=0.1)
    before = weights_of(model)
    train(accelerator, model, optimizer, range(8))
    return weights_of(model) - before


def test_the_check_of_an_unknown_optimizer_leaves_no_trace():
    assert relative_error(*(on_ranks(moved_under, each)[0] for each in (InPlace, torch.optim.SGD))) < 1e-4


def around_the_wrapper():
    accelerator, model, optimizer = prepared(local("no"))
    with messages() as said:
        train(accelerator, model, optimizer, range(3))
    assert not said
    with messages() as said:
        train(accelerator, model.module, optimizer, range(2))
    return said


def test_training_the_unwrapped_model_is_warned_of():
    (warning,) = on_ranks(around_the_wrapper)[0]
    assert "not the unwrapped one" in warning
