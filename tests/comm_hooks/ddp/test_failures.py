"""Whatever goes wrong, no rank hangs. A hang would run into the deadline, which is far below the default timeout."""

import gc
import os
import re
import signal
import sys
import threading
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized

from accelerate import InitProcessGroupKwargs

from ..ranks import LAYOUTS, on_new_ranks, on_ranks
from ..training import accelerator_for, bucket_hook_of, fields_for, loss_on_batch, mlp, prepared_mlp, train


SETTINGS = [fields_for(hook) for hook in ("fp16", "int4", "power_sgd")] + [fields_for("no", shard_optimizer=True)]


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


# Below, each setting also meets a kill on several machines.
@parameterized.expand(
    [(fields, fault) for fields in SETTINGS[2:] for fault in ("kill", "interrupt", "exit", "raise")]
    + [(SETTINGS[0], "interrupt"), (SETTINGS[1], "exit"), (SETTINGS[1], "raise")]
)
def test_survivors_raise(fields, fault):
    awaited = (0, 2) if fault == "raise" else (0, 2, 1)
    for code, error in on_new_ranks(fail_in_mid_exchange, fields, fault, size=3, awaited=awaited)[:2]:
        assert code == 1 and "communication hook failed" in error


def survive_a_kill(fields, fault, folder):
    """No survivor exits before all have raised, so none learns of the failure from another's exit."""
    with pytest.raises(RuntimeError, match="communication hook failed" if fault == "kill" else "gloo"):
        fail_in_mid_exchange(fields, fault)
    (folder / str(dist.get_rank())).touch()
    while len(list(folder.iterdir())) < dist.get_world_size() - 1:
        time.sleep(0.05)


@pytest.mark.parametrize(
    "fields, layout, fault",
    [
        *((fields, layout, "kill") for fields, layout in zip(SETTINGS, LAYOUTS[:2] * 2)),
        (SETTINGS[1], LAYOUTS[2], "kill"),
        (SETTINGS[3], LAYOUTS[0], "kill_in_step"),
    ],
)
def test_ranks_that_never_talk_to_a_killed_one_raise_too(fields, layout, fault, tmp_path):
    survivors = [rank for rank in range(len(layout)) if rank != 1]
    outcomes = on_new_ranks(survive_a_kill, fields, fault, tmp_path, size=layout, awaited=survivors)
    assert outcomes == [(0, None)] * len(survivors)


@parameterized.expand([(fields, 2) for fields in SETTINGS[::2]] + [(SETTINGS[1], LAYOUTS[0])])
def test_the_users_timeout_ends_a_stall(fields, size):
    awaited = [0] if size == 2 else [0, 2, 3]
    codes, errors = zip(*on_new_ranks(fail_in_mid_exchange, fields, "stall", size=size, awaited=awaited))
    assert set(codes) == {1} and re.search("Timed out|timeout", " ".join(errors))


def leave(then):
    accelerator, model, optimizer = prepared_mlp(fields_for("power_sgd"))
    train(accelerator, model, optimizer, range(2))
    dist.barrier()
    if dist.get_rank() == 1:
        return
    if then == "barrier":
        dist.barrier()
    elif then == "train":
        train(accelerator, model, optimizer, range(1))
    elif then == "vanish":
        os._exit(0)


@parameterized.expand(["barrier", "train"])
def test_a_rank_that_waits_for_the_last_save_holds_up_no_collective(then):
    assert [code for code, _ in on_new_ranks(leave, then)] == [1, 0]


def test_a_rank_does_not_wait_for_a_save_by_a_dead_one():
    assert [code for code, _ in on_new_ranks(leave, "vanish")] == [0, 0]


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
    gc.collect()
    deadline = time.monotonic() + 20
    while resources() != before and time.monotonic() < deadline:
        time.sleep(0.05)
    after = resources()
    dist.barrier()
    return before, after


@parameterized.expand([(fields_for(hook),) for hook in ("auto", "fp16", "int4", "power_sgd")] + [(SETTINGS[-1],)])
def test_no_thread_or_socket_is_left(fields):
    for code, (before, after) in on_new_ranks(prepare_repeatedly, fields):
        assert code == 0 and after == before


def resources_without_a_hook():
    accelerator, model = accelerator_for({}), mlp()
    python_threads = threading.active_count()
    groups = dist.get_pg_count()
    model = accelerator.prepare(model)
    loss_on_batch(model, 0).backward()
    return threading.active_count() <= python_threads, dist.get_pg_count() == groups, model._comm_hooks


def test_without_a_hook_nothing_is_added():
    assert on_ranks(resources_without_a_hook)[0] == (True, True, [])
