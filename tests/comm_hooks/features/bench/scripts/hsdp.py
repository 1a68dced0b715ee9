"""A script for `comm-bench`, with two replicas of two shards."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from accelerate import Accelerator, FullyShardedDataParallelPlugin


accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
mesh = dist.init_device_mesh(accelerator.device.type, (2, 2), mesh_dim_names=("replicate", "shard"))
model = accelerator.prepare(fully_shard(torch.nn.Linear(400, 400), mesh=mesh))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(40):
    accelerator.backward(model(torch.randn(4, 400, device=accelerator.device)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
