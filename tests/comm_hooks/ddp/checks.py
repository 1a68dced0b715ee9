"""Checks of a DDP hook that the features repeat with settings of their own."""

import gc
import math
import random
import re
import signal
import sys
import threading
import time
from datetime import timedelta

import numpy
import psutil
import pytest
import torch
import torch.distributed as dist

from accelerate import InitProcessGroupKwargs

from ..ranks import count_of, on_new_ranks
from ..training import (
    ERROR,
    SHAPES,
    Dictated,
    accelerator_for,
    assert_hook_ran,
    bucket_hook_of,
    dictated,
    exchange,
    fields_for,
    flat,
    loss_on_batch,
    mean_gradient,
    mlp,
    noise,
    outputs,
    own_gradients,
    prepared_mlp,
    relative_error,
    residual_of,
    train,
)


def zero_steps(hook, options=None):
    accelerator, model, optimizer = dictated(fields_for(hook, options=options))
    zeros = [torch.zeros(shape) for shape in SHAPES]
    assert not flat(exchange(model, zeros)).any()
    exchange(model, own_gradients(0))
    assert_hook_ran(accelerator, 2)
    before = residual_of(optimizer)
    assert not flat(exchange(model, zeros)).any()
    assert torch.equal(residual_of(optimizer), before)
    # Zeros must not leave a hook stuck. This model has no residual to blur the result.
    model = dictated(fields_for(hook, options=options))[1]
    exchange(model, zeros)
    for weight, output in zip(model.parameters(), exchange(model, [torch.ones(shape) * 50 for shape in SHAPES])):
        assert relative_error(output, torch.full_like(weight, 50)) < max(ERROR[hook], 0.1)


def errors_with_an_exclusion(hook):
    """Of each of `SHAPES`, when the third is excluded."""
    sizes = list(map(math.prod, SHAPES))
    sent = outputs(fields_for(hook, options={"exclude": ["weights.2"]}))[-1].split(sizes)
    return list(map(relative_error, sent, mean_gradient(2, range(dist.get_world_size())).split(sizes)))


def _build(shape, dtype, strides):
    if strides == "reversed":
        return torch.zeros(shape[::-1], dtype=dtype).permute(list(reversed(range(len(shape)))))
    return torch.zeros(*shape, 2, dtype=dtype)[..., 0] if strides == "strided" else torch.zeros(shape, dtype=dtype)


def _generators():
    return torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()


def exchange_steps(hook, parameters, bucket, fault=None, scales=(1, 1, 1)):
    """Three steps. `fault` adds one in between, with a non-finite value on the last rank."""
    torch.manual_seed(dist.get_rank())
    untouched = _generators()
    accelerator = accelerator_for(fields_for(hook, bucket_cap_mb=bucket, find_unused_parameters=bucket == 0.02))
    model = Dictated([_build(*parameter) for parameter in parameters])
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))

    def inputs(step, rank):
        return [noise(shape, step, rank, i).to(dtype) for i, (shape, dtype, _) in enumerate(parameters)]

    sent = []
    for step, scale in enumerate(scales):
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        if fault is not None and step == 2:
            gradients = [gradient for gradient in inputs(9, dist.get_rank())]
            index = [i for i, gradient in enumerate(gradients) if gradient.numel()][fault[0]]
            if dist.get_rank() == dist.get_world_size() - 1:
                gradients[index].view(-1)[-1] = fault[1]
            assert not exchange(model, gradients, scale)[index].isfinite().all()
        sent.append(flat(exchange(model, inputs(step, dist.get_rank()), scale)) / scale)
    assert _generators() == untouched
    assert accelerator.comm_stats()["steps"] == len(scales) + (fault is not None)
    ranks = range(dist.get_world_size())
    exact = sum(flat(inputs(step, rank)) for step in range(len(scales)) for rank in ranks) / len(ranks)
    return {"outputs": torch.stack(sent), "residual": residual_of(optimizer), "exact": exact}


def fail_in_mid_exchange(fields, fault):
    handlers = [InitProcessGroupKwargs(backend="gloo", timeout=timedelta(seconds=3))]
    handlers *= fault in ("stall", "kill_in_step")
    accelerator, model, optimizer = prepared_mlp(fields, kwargs_handlers=handlers)
    train(accelerator, model, optimizer, range(3))
    if dist.get_rank() == 1:
        sent = {"kill": signal.SIGKILL, "stall": signal.SIGSTOP, "interrupt": signal.SIGINT}
        if fault in sent:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            next(model.parameters()).register_hook(lambda gradient: signal.raise_signal(sent[fault]))
        elif fault == "kill_in_step":
            torch.optim.AdamW.step = lambda self: signal.raise_signal(signal.SIGKILL)
        elif fault == "exit":
            sys.exit(3)
        else:
            bucket_hook_of(model).averager.reduce = lambda bucket: 1 / 0
            with pytest.raises(RuntimeError, match="ZeroDivisionError"):
                train(accelerator, model, optimizer, range(1))
            # Staying alive, so that only the hook can have told the others.
            time.sleep(600)
    train(accelerator, model, optimizer, range(1))


def check_survivors_raise(fields, fault):
    awaited = (0, 2) if fault == "raise" else (0, 2, 1)
    for code, error in on_new_ranks(fail_in_mid_exchange, fields, fault, size=3, awaited=awaited)[:2]:
        assert code == 1 and "communication hook failed" in error, error


def survive_a_kill(fields, fault, folder):
    """No survivor exits before all have raised, so none learns of the failure from another's exit."""
    with pytest.raises(RuntimeError, match="communication hook failed" if fault == "kill" else "gloo"):
        fail_in_mid_exchange(fields, fault)
    (folder / str(dist.get_rank())).touch()
    while len(list(folder.iterdir())) < dist.get_world_size() - 1:
        time.sleep(0.05)


def check_all_learn_of_a_kill(fields, layout, folder, fault="kill"):
    survivors = [rank for rank in range(len(layout)) if rank != 1]
    outcomes = on_new_ranks(survive_a_kill, fields, fault, folder, size=layout, awaited=survivors)
    assert outcomes == [(0, None)] * len(survivors), outcomes


def check_a_stall_ends(fields, size):
    survivors = [rank for rank in range(count_of(size)) if rank != 1]
    codes, errors = zip(*on_new_ranks(fail_in_mid_exchange, fields, "stall", size=size, awaited=survivors))
    assert set(codes) == {1} and re.search("Timed out|timeout", " ".join(errors)), errors


def resources():
    return threading.active_count(), psutil.Process().num_threads(), psutil.Process().num_fds()


def prepare_repeatedly(fields):
    accelerator = accelerator_for({})
    loss_on_batch(accelerator.prepare(mlp()), 0).backward()
    before = resources()
    # Rank 0 holds the store, and so sockets of the other rank.
    dist.barrier()
    for _ in range(3):
        accelerator, model, optimizer = prepared_mlp(fields)
        train(accelerator, model, optimizer, range(2))
        model = accelerator.prepare(accelerator.unwrap_model(model))
        train(accelerator, model, optimizer, range(2))
        assert resources() > before
        model, optimizer = accelerator.free_memory(model, optimizer)
    # The watchdog's threads last as long as the accelerator.
    del accelerator
    gc.collect()
    deadline = time.monotonic() + 20
    while resources() != before and time.monotonic() < deadline:
        time.sleep(0.05)
    after = resources()
    dist.barrier()
    return before, after


def check_nothing_is_left(fields):
    for code, (before, after) in on_new_ranks(prepare_repeatedly, fields):
        assert code == 0 and after == before, (before, after)
