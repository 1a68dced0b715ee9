"""Prepares and trains models under local steps."""

import torch
import torch.distributed as dist

from ...training import accelerator_for, mlp, weights_of


def local(hook="int4", period=4, **options):
    return {"comm_hook": hook, "sync_every": period, "comm_state_option": options}


def prepared(fields, module=None, optimizer_class=torch.optim.AdamW, **keywords):
    accelerator, module = accelerator_for(fields, **keywords), module or mlp()
    return accelerator, *accelerator.prepare(module, optimizer_class(module.parameters(), lr=0.01))


def distinct(tensor):
    """How many different values the ranks hold."""
    everyone = tensor.new_empty(dist.get_world_size(), *tensor.shape)
    dist.all_gather(list(everyone), tensor)
    return len(everyone.unique(dim=0))


def versions_of(model):
    return distinct(weights_of(model))
