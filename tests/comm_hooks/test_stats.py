import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from accelerate.comm_hooks.runtime.transport import Transport

from .ranks import bytes_written, counts_bytes, messages, on_ranks
from .training import ALL_HOOKS, Dictated, accelerator_for, exchange, fields_for, flat, noise, relative_error


SHAPES = [(512, 512), (300, 700), (100,)]


def gradients(step, rank):
    return [noise(shape, step, rank, index) for index, shape in enumerate(SHAPES)]


def prepare(accelerator):
    model = Dictated([torch.zeros(shape) for shape in SHAPES])
    return accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))


def measured(fields):
    accelerator = accelerator_for(fields)
    model, optimizer = prepare(accelerator)
    ranks = range(dist.get_world_size())
    for step in range(8):
        if step == 2:
            assert accelerator.comm_stats(reset=True)["steps"] == 2
            before = bytes_written()
        sent = flat(exchange(model, gradients(step, dist.get_rank())))
        optimizer.step()
    error = relative_error(sent, sum(flat(gradients(7, rank)) for rank in ranks) / len(ranks))
    return accelerator.comm_stats(), bytes_written() - before, error


@parameterized.expand([(hook, size) for hook in ALL_HOOKS for size in (2, 3)])
def test_figures_match_what_happened(hook, size):
    stats, _, error = on_ranks(measured, fields_for(hook), size=size)[0]
    assert all(type(value) in (int, float) for value in stats.values())
    assert stats["steps"] == 6 and stats["bytes_plain_ddp"] == round(6 * 2 * (size - 1) / size * 4 * 472_244)
    assert stats["compression_ratio"] == stats["bytes_plain_ddp"] / stats["bytes_sent"] > 1.95
    assert stats["relative_error"] == pytest.approx(error, rel=0.15)
    assert min(stats["wait_seconds"], stats["encode_seconds"], stats["decode_seconds"]) > 0


@counts_bytes
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("hook, sharded", [("fp16", False), ("int4", False), ("no", True), ("int8", True)])
def test_bytes_match_the_kernels_count(hook, sharded, size):
    stats, written, _ = on_ranks(measured, fields_for(hook, shard_optimizer=sharded), size=size)[0]
    assert stats["bytes_sent"] == pytest.approx(written, rel=0.05)
    assert hook != "no" or stats["bytes_sent"] < 1.03 * stats["bytes_plain_ddp"]


def errors_beside_a_large_column(hook, sharded):
    """In fp16 the second tensor's other columns underflow, as if a codec had rounded them away."""
    accelerator = accelerator_for(fields_for(hook, shard_optimizer=sharded))
    model, given = prepare(accelerator)[0], gradients(0, dist.get_rank())
    given[1] *= torch.where(torch.arange(700) % 8 == 0, 1, 1e-9)
    exchange(model, given)
    return accelerator.comm_stats()


@parameterized.expand([False, True])
def test_the_worst_tensors_error_shows_weights_that_get_no_gradient(sharded):
    starved, fed = (on_ranks(errors_beside_a_large_column, hook, sharded)[0] for hook in ("fp16", "int8"))
    assert starved["relative_error"] < 0.001 and starved["worst_tensor_error"] == pytest.approx(7 / 8, abs=0.05)
    assert 0.01 < fed["worst_tensor_error"] < 0.06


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
    accelerator = accelerator_for("int8")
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


@parameterized.expand(["fp16", "int4", "power_sgd"])
def test_the_profiler_of_one_rank_sees_named_spans(hook):
    assert on_ranks(profiled, hook)[0] == {"comm_hook::encode", "comm_hook::exchange", "comm_hook::decode"}


def counted(fields, registers):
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
    assert b"observer" not in file.getvalue()
    return accelerator.comm_stats(), written


@counts_bytes
@pytest.mark.parametrize(
    "fields, registers",
    [({"comm_report": True}, False), ({"comm_report": True}, True), ({"comm_hook": allreduce_hook}, False)],
)
def test_comm_stats_counts_plain_ddp_and_times_a_users_hook(fields, registers):
    stats, written = on_ranks(counted, fields, registers, size=3)[0]
    assert stats["steps"] == 3 and stats["wait_seconds"] > 0
    assert stats["bytes_plain_ddp"] == pytest.approx(written, rel=0.02)
    assert stats["bytes_sent"] == (0 if registers or "comm_hook" in fields else stats["bytes_plain_ddp"])
