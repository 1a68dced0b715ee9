"""Prepares a model and an optimizer in each of the ways that shard."""

import pytest
import torch
import torch.distributed as dist
from torch import optim
from torch.distributed.optim import ZeroRedundancyOptimizer

from ...models import Branching
from ...training import accelerator_for, fields_for, mlp
from ..power_sgd.saving import WARMING_UP


STATE, GRADIENTS = "shard_optimizer", "shard_gradients"
both_fields = pytest.mark.parametrize("field", [STATE, GRADIENTS])
WHOLE, SCATTERED = ["zero", "shard_optimizer"], ["overlapped", "shard_gradients"]
WAYS = WHOLE + SCATTERED
OPTIMIZERS = {
    "sgd": (optim.SGD, {"lr": 0.1, "momentum": 0.9}),
    "adam": (optim.Adam, {"lr": 0.01, "eps": 1e-5}),
    "adamw": (optim.AdamW, {"lr": 0.01, "eps": 1e-5}),
    "fused": (optim.AdamW, {"lr": 0.01, "eps": 1e-5, "fused": True}),
}
OTHERS = ["ASGD", "Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "Adafactor"]
OPTIMIZERS.update({name: (getattr(optim, name), {"lr": 0.01}) for name in OTHERS})
UNUSED = {"model": Branching, "ddp": {"find_unused_parameters": True}}


def sharded(field, hook="no", **options):
    return fields_for(hook, options=options, **{field: True})


# Both the optimizer's state and the hook's are spread over the ranks.
def with_power_sgd(field):
    return {**WARMING_UP, field: True}


def fields_of(way):
    return {way: True} if way.startswith("shard_") else {}


def own_values(gradient):
    """A copy of a gradient's memory, which is NaN outside this rank's shard."""
    raw = torch.empty(0)
    raw.data = gradient
    return raw.clone()


def shares_held(model, optimizer):
    """The shares of the optimizer's state, and of the gradients, that the average rank holds."""

    def values_in(state):
        return sum(value.numel() for values in state.values() for value in values.values() if value.dim())

    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    missing = sum(own_values(gradient).isnan().sum().item() for gradient in gradients)
    dist.all_reduce(counts := torch.tensor([values_in(optimizer.state), missing]))
    held, missing = (counts / dist.get_world_size()).tolist()
    return held / values_in(optimizer.state_dict()["state"]), 1 - missing / sum(each.numel() for each in gradients)


def build(way, name="adamw", feature=None, fields=None):
    feature = feature or {}
    scaler = torch.amp.GradScaler("cpu", init_scale=32.0, growth_interval=2) if feature.get("scaler") else None
    fields = {**(fields or fields_for("no")), **feature.get("ddp", {})} | fields_of(way)
    accelerator, model = accelerator_for(fields, scaler), feature.get("model", mlp)()
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1]},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "lr": 0.02},
    ][: 1 if feature.get("late_group") else 2]
    optimizer_class, arguments = OPTIMIZERS[name]
    groups[0].update({} if name == "Rprop" else {"weight_decay": 0.1})
    if way in ("zero", "overlapped"):
        optimizer = ZeroRedundancyOptimizer(groups, optimizer_class, overlap_with_ddp=way == "overlapped", **arguments)
    else:
        optimizer = optimizer_class(groups, **arguments)
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.95**step)
    if feature.get("order") == "optimizer_first":
        optimizer = accelerator.prepare(optimizer)
    if feature.get("order") == "model_first":
        model = accelerator.prepare(model)
    return accelerator, *accelerator.prepare(model, optimizer, scheduler)
