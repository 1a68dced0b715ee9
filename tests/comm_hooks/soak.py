"""2,000 steps of each hook, with random overflows and resumes. `make soak` runs it; the suite does not."""

import ctypes
import gc
import math
import random

import psutil
import pytest
import torch
import torch.distributed as dist

from .ranks import on_ranks
from .training import ALL_HOOKS, fields_for, loss_on_batch, prepared_mlp, the_same_everywhere, weights_of


STEPS = 2000


def memory_in_use():
    gc.collect()
    # glibc keeps what the threads of dropped models have freed, which would look like growth.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    return psutil.Process().memory_info().rss


def soak(fields, folder):
    def prepare():
        return prepared_mlp(fields, scaler=torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=50))

    chance, period = random.Random(0), fields.get("sync_every", 1)
    accelerator, model, optimizer = prepare()
    # torch records its last 2,000 collectives, in 1.5 MB. Filled during the run, that would look like growth.
    for _ in range(2000):
        dist.barrier()
    memory = []
    for step in range(STEPS):
        overflows, culprit = chance.random() < 0.02, chance.randrange(2)
        loss = loss_on_batch(model, step)
        accelerator.backward(loss * (math.inf if overflows and dist.get_rank() == culprit else 1))
        optimizer.step()
        optimizer.zero_grad()
        assert optimizer.step_was_skipped == (overflows and (period == 1 or dist.get_rank() == culprit))
        the_same_everywhere(accelerator.gather(weights_of(model)[None]))
        if chance.random() < 0.01:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
            accelerator, model, optimizer = prepare()
            accelerator.load_state(folder)
        if step % 100 == 99:
            memory.append(memory_in_use())
    return loss.item(), (min(memory[-5:]) - min(memory[5:10])) / 2**20


@pytest.mark.parametrize("shard", [{}, {"shard_optimizer": True}, {"shard_gradients": True}])
@pytest.mark.parametrize("hook", ALL_HOOKS)
def test_ranks_stay_identical_and_memory_flat(hook, shard, tmp_path):
    for loss, growth_mb in on_ranks(soak, fields_for(hook, pinned=False, **shard), tmp_path, deadline=900):
        assert loss < 0.2 and growth_mb < 2


@pytest.mark.parametrize(
    "fields",
    [
        {"shard_optimizer": True, "comm_state_option": {"weights": "int8"}},
        {"shard_gradients": True, "comm_state_option": {"weights": "int4"}},
        {"sync_every": 8, "comm_state_option": {"start_localSGD_iter": 0}},
    ],
)
def test_so_they_do_when_weights_are_rounded(fields, tmp_path):
    for loss, growth_mb in on_ranks(soak, {"comm_hook": "int4", **fields}, tmp_path, deadline=900):
        assert loss < 0.2 and growth_mb < 2
