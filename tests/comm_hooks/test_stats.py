from functools import partial

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from accelerate.comm_hooks.runtime.transport import Transport

from .measuring import counted, errors_beside_a_large_column, gradients, prepare, six_steps
from .ranks import bytes_written, counts_bytes, messages, on_ranks
from .training import (
    ALL_HOOKS,
    DISTINCT_HOOKS,
    accelerator_for,
    exchange,
    fields_for,
    flat,
    gradients_of,
    relative_error,
)


def measured(hook):
    model, stats, written = six_steps(fields_for(hook))
    ranks = range(dist.get_world_size())
    error = relative_error(flat(gradients_of(model)), sum(flat(gradients(7, rank)) for rank in ranks) / len(ranks))
    return stats, written, error


@counts_bytes
@pytest.mark.parametrize("hook, size", [(hook, 2) for hook in ALL_HOOKS] + [(hook, 3) for hook in DISTINCT_HOOKS])
def test_figures_match_what_happened(hook, size):
    stats, written, error = on_ranks(measured, hook, size=size)[0]
    assert all(type(value) in (int, float) for value in stats.values())
    assert stats["steps"] == 6 and stats["bytes_plain_ddp"] == round(6 * 2 * (size - 1) / size * 4 * 472_244)
    assert stats["compression_ratio"] == stats["bytes_plain_ddp"] / stats["bytes_sent"] > 1.95
    # The kernel also counts gloo's headers, of which there are some kilobytes a step.
    assert stats["bytes_sent"] == pytest.approx(written, rel=0.05, abs=6 * 8000)
    assert stats["relative_error"] == pytest.approx(error, rel=0.15)
    assert min(stats["wait_seconds"], stats["encode_seconds"], stats["decode_seconds"]) > 0


def test_the_worst_tensors_error_shows_weights_that_get_no_gradient():
    lost, kept = (on_ranks(errors_beside_a_large_column, fields_for(hook))[0] for hook in ("fp16", "bf16"))
    assert lost["relative_error"] < 0.001 and lost["worst_tensor_error"] == pytest.approx(7 / 8, abs=0.05)
    assert 0.001 < kept["worst_tensor_error"] < 0.02


def bytes_for_small_sums():
    transport, written = Transport(dist.group.WORLD), []
    for all_reduce in (transport.all_reduce, partial(dist.all_reduce, async_op=True)):
        tensor, before = torch.ones(64), bytes_written()
        for _ in range(10):
            all_reduce(tensor).wait()
        written.append(bytes_written() - before)
        assert (tensor == 2**10).all()
    return written


@counts_bytes
def test_two_ranks_sum_a_small_tensor_in_fewer_messages_than_gloos_ring():
    ours, ring = on_ranks(bytes_for_small_sums)[0]
    assert ours < 0.8 * ring


def by_model():
    accelerator = accelerator_for("fp16")
    busy, idle = prepare(accelerator)[0], prepare(accelerator)[0]
    exchange(busy, gradients(0, 0))
    if accelerator.is_main_process:
        return [accelerator.comm_stats(model)["steps"] for model in (busy, accelerator.unwrap_model(busy), idle, None)]


def test_one_rank_may_ask_about_one_model():
    assert on_ranks(by_model)[0] == [1, 1, 0, 1]


def without_a_hook():
    accelerator = accelerator_for({})
    exchange(prepare(accelerator)[0], gradients(0, 0))
    with messages() as said:
        accelerator.comm_stats()
    return said


def test_plain_ddp_says_that_it_is_not_measured():
    assert "nothing to report" in on_ranks(without_a_hook)[0][0]


def profiled(hook):
    model = prepare(accelerator_for(fields_for(hook)))[0]
    exchange(model, gradients(0, 0))
    if dist.get_rank() == 1:
        return exchange(model, gradients(1, 1))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        exchange(model, gradients(1, 0))
    return {event.name for event in profile.events() if event.name.startswith("comm_hook::")}


@parameterized.expand(DISTINCT_HOOKS)
def test_the_profiler_of_one_rank_sees_named_spans(hook):
    assert on_ranks(profiled, hook)[0] == {"comm_hook::encode", "comm_hook::exchange", "comm_hook::decode"}


@counts_bytes
def test_a_users_hook_is_timed_and_its_bytes_are_unknown():
    stats, written = on_ranks(counted, {"comm_hook": allreduce_hook}, size=3)[0]
    assert stats["steps"] == 3 and stats["wait_seconds"] > 0 and stats["bytes_sent"] == 0
    assert stats["bytes_plain_ddp"] == pytest.approx(written, rel=0.02)
