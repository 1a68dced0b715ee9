"""Prepares models under FSDP2 on the shared ranks."""

from functools import wraps

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from accelerate import DistributedType, PartialState
from accelerate.comm_hooks.features.fsdp2.fsdp_internals import takes_custom_collectives
from accelerate.test_utils.scripts.check_fsdp2_hooks import Net, batch, sharding_accelerator
from accelerate.utils import is_torch_version

from ...training import flat


needs_hooks = pytest.mark.skipif(not takes_custom_collectives(), reason="FSDP2 takes hooks from torch 2.9 on")
needs_2_16 = pytest.mark.skipif(is_torch_version("<", "2.16"), reason="uses what torch 2.16 has added")
FSDP2_HOOKS = ["fp16", "bf16", "int8", "int4", "int2", "int1"]


def under_fsdp2(function):
    """FSDP marks the whole process, which later tests share."""

    @wraps(function)
    def run(*arguments, **keywords):
        try:
            return function(*arguments, **keywords)
        finally:
            PartialState._shared_state["distributed_type"] = DistributedType.MULTI_CPU

    return run


def fields_of(hook, **options):
    return {"comm_hook": hook, "comm_state_option": options}


def prepared_net(fields, optimizer_class=torch.optim.AdamW, **settings):
    accelerator = sharding_accelerator(fields, **settings)
    torch.manual_seed(0)
    module = Net()
    return accelerator, *accelerator.prepare(module, optimizer_class(module.parameters(), lr=0.01))


def prepared_by_hand(module, fields, mesh=None, **settings):
    """Sharded by the script, as one parameter group."""
    accelerator = sharding_accelerator(fields)
    mesh = mesh or dist.init_device_mesh("cpu", (dist.get_world_size(),))
    return accelerator, accelerator.prepare(fully_shard(module, mesh=mesh, **settings))


def train(accelerator, model, optimizer, steps):
    for step in steps:
        accelerator.backward(model(batch(accelerator, step)))
        optimizer.step()
        optimizer.zero_grad()


def whole_weights(model):
    return flat(parameter.full_tensor() for parameter in model.parameters())


def whole_gradients(model):
    return [None if parameter.grad is None else parameter.grad.full_tensor() for parameter in model.parameters()]
