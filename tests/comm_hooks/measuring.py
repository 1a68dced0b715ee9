"""Runs that compare `comm_stats` with what happened."""

import copy
import io

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from .ranks import bytes_written
from .training import (
    Dictated,
    accelerator_for,
    backward,
    names_accelerate,
    noise,
)


SHAPES = [(512, 512), (300, 700), (100,)]


def gradients(step, rank):
    return [noise(shape, step, rank, index) for index, shape in enumerate(SHAPES)]


def prepare(accelerator):
    model = Dictated([torch.zeros(shape) for shape in SHAPES])
    return accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))


def six_steps(fields):
    """The model, its statistics, and the bytes by the kernel's count."""
    accelerator = accelerator_for(fields)
    model, optimizer = prepare(accelerator)
    for step in range(8):
        if step == 2:
            assert accelerator.comm_stats(reset=True)["steps"] == 2
            before = bytes_written()
        backward(model, gradients(step, dist.get_rank()))
        optimizer.step()
    return model, accelerator.comm_stats(), bytes_written() - before


def errors_beside_a_large_column(fields):
    """In fp16 the second tensor's other columns underflow, as if a codec had rounded them away."""
    accelerator = accelerator_for(fields)
    model, given = prepare(accelerator)[0], gradients(0, dist.get_rank())
    given[1] *= torch.where(torch.arange(700) % 8 == 0, 1, 1e-14)
    backward(model, given)
    return accelerator.comm_stats()


def counted(fields, registers=False):
    """The statistics and the kernel's count for three steps. With `registers`, the script adds a hook itself."""
    accelerator = accelerator_for(fields)
    model = accelerator.prepare(torch.nn.Linear(1000, 500))
    if registers:
        model.register_comm_hook(None, allreduce_hook)
    for step in range(5):
        if step == 2:
            before, _ = bytes_written(), accelerator.comm_stats(reset=True)
        model(torch.ones(1000)).sum().backward()
    written = bytes_written() - before
    torch.save(model, file := io.BytesIO())
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        other(torch.ones(1000)).sum().backward()
    assert not names_accelerate(file.getvalue())
    return accelerator.comm_stats(), written
