"""Prepares and trains models under local steps."""

import torch
import torch.distributed as dist

from ...training import accelerator_for, mlp, noise, weights_of


def local(hook="int4", period=4, **options):
    """Fields under which every step is local, unless `options` say otherwise."""
    return {"comm_hook": hook, "sync_every": period, "comm_state_option": {"start_localSGD_iter": 0, **options}}


def prepared(fields, module=None, optimizer_class=torch.optim.AdamW, rate=0.01, **keywords):
    accelerator, module = accelerator_for(fields, **keywords), module or mlp()
    return accelerator, *accelerator.prepare(module, optimizer_class(module.parameters(), lr=rate))


def distinct(tensor):
    """How many different values the ranks hold."""
    everyone = tensor.new_empty(dist.get_world_size(), *tensor.shape)
    dist.all_gather(list(everyone), tensor)
    return len(everyone.unique(dim=0))


def versions_of(model):
    return distinct(weights_of(model))


def loss_on_own_outputs(model, step):
    """Each rank teaches other outputs, so a model that has learned from one rank alone stays wrong on the rest."""
    inputs = noise((32, 24), step, dist.get_rank())
    return (model(inputs) - 1)[:, dist.get_rank() :: dist.get_world_size()].square().mean()


@torch.no_grad()
def assert_has_learned_from_all(model):
    assert versions_of(model) == 1
    assert (model.module(noise((256, 24), -1)) - 1).square().mean() < 0.05
