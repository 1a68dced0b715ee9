"""The CUDA path on simulated streams: no race, and no wait on the host."""

from contextlib import ExitStack, nullcontext
from unittest.mock import patch

import pytest
import torch
from parameterized import parameterized

from accelerate.comm_hooks.collectives import encoded, hierarchical
from accelerate.comm_hooks.collectives.exchange import Exchange
from accelerate.comm_hooks.runtime.buffers import Buffers
from accelerate.comm_hooks.runtime.clock import HostCopy, Timestamp
from accelerate.test_utils.scripts.check_comm_hooks import train_locally, train_with_everything

from ..ranks import LAYOUTS, count_of, on_ranks
from ..training import fields_for, prepared_mlp, train


pytest.importorskip("numba")
pytest.importorskip("triton")
from .simulation import Pending, SimulatedGPU  # noqa: E402
from .streams import Event, Stream  # noqa: E402


def fresh_buffers(gpu, stream=None):
    def borrow(buffers, request, like):
        with gpu._on(stream or gpu.current):
            return request.of(like.new_empty(request.size, dtype=torch.uint8)), lambda: None

    return patch.object(Buffers, "borrow", borrow)


def gather_after(action):
    gather = Exchange.gather
    return patch.object(Exchange, "gather", lambda exchange, flat: (action(flat), gather(exchange, flat))[1])


# Each takes away one thing that keeps the path right, and names what must then be found.
FAULTS = {
    "hook_ignores_backward": (
        lambda gpu: patch.object(Stream, "wait_event", lambda stream, event: None),
        "on the hook's may overtake copy_ on default",
    ),
    "collective_not_awaited": (
        lambda gpu: patch.object(Pending, "wait", lambda pending: pending.work.wait()),
        "triton on the hook's may overtake alltoall_base_ on nccl",
    ),
    "result_not_awaited": (
        lambda gpu: patch.object(gpu, "wait_for_results", lambda: None),
        "copy_ on default may overtake triton on the hook's",
    ),
    "peer_copies_early": (
        lambda gpu: patch.object(Timestamp, "wait", lambda timestamp: None),
        "to on a peer's may overtake",
    ),
    "memory_of_another_stream": (
        lambda gpu: fresh_buffers(gpu, gpu.default),
        "default may get memory that",
    ),
}


def races_in(fields, fault=None):
    """With a scaler, accumulation, unused parameters, an overflow, and saves by the main rank alone."""
    with ExitStack() as stack:
        gpu = stack.enter_context(SimulatedGPU().running())
        for module in (encoded, hierarchical):
            stack.enter_context(patch.object(module, "DEVICE_JOB", 2**13))
        if fault:
            stack.enter_context(FAULTS[fault][0](gpu))
        weights = train_with_everything(fields)
    assert gpu.launches and (weights == weights[0]).all()
    return sorted(gpu.races)


@parameterized.expand(
    [
        ("no", 3, "shard_gradients"),
        ("no", 2, "shard_optimizer"),
        ("fp16", 2, None),
        ("bf16", 3, "shard_gradients"),
        ("int8", LAYOUTS[0], None),
        ("int4", 2, "shard_gradients"),
        ("int4", 3, None),
        ("int2", 2, None),
        ("int1", LAYOUTS[0], "shard_gradients"),
        ("auto", 3, None),
        ("power_sgd", LAYOUTS[0], None),
        ("power_sgd", 2, "shard_optimizer"),
        ("batched_power_sgd", 3, None),
    ]
)
def test_no_use_of_memory_can_overtake_another(hook, size, sharding):
    fields = fields_for(hook, pinned=False, gradient_as_bucket_view=bool(sharding) and size == 2)
    fields |= {sharding: True} if sharding else {}
    assert on_ranks(races_in, fields, size=size) == [[]] * count_of(size)


def test_nor_can_one_in_gathering_updates():
    fields = fields_for("int4", options={"weights": "int4"}, shard_gradients=True)
    assert on_ranks(races_in, fields, size=LAYOUTS[0]) == [[]] * 4


def races_in_local_steps():
    with SimulatedGPU().running() as gpu:
        weights = train_locally("int4")
    assert gpu.launches["triton"] and (weights == weights[0]).all()
    return sorted(gpu.races)


def test_nor_can_one_in_local_steps():
    assert on_ranks(races_in_local_steps) == [[]] * 2


def within_a_period_of_local_steps():
    """The fourth to seventh step of eight, with a gate that has opened and the host far ahead of the device."""
    with SimulatedGPU().running() as gpu:
        accelerator, model, optimizer = prepared_mlp({"comm_hook": "int4", "sync_every": 8})
        optimizer.param_groups[0]["lr"] = 1e-4
        train(accelerator, model, optimizer, range(43))
        gpu.waits.clear(), gpu.pageable.clear(), gpu.launches.clear()
        train(accelerator, model, optimizer, range(4))
    assert accelerator.comm_stats()["local_step_share"] == 15 / 47 and not gpu.races
    swapping = sum(count for name, count in gpu.launches.items() if name.startswith("_foreach") and "norm" not in name)
    return gpu.waits, gpu.pageable, swapping / 4


def test_a_local_step_waits_for_nothing_and_swaps_in_a_few_launches():
    waits, pageable, launches = on_ranks(within_a_period_of_local_steps)[0]
    assert not waits and not pageable and 8 <= launches <= 16


@parameterized.expand(FAULTS)
def test_a_planted_race_is_found(fault):
    fields = {"shard_optimizer": True, "comm_hook": "no"} if "peer" in fault else fields_for("int4")
    assert any(FAULTS[fault][1] in race for races in on_ranks(races_in, fields, fault, size=3) for race in races)


def withheld_in_a_step(fields, is_pooled=True):
    """As a share of the gradients' bytes, in the seventh step, when the host has never waited for the device."""
    with SimulatedGPU(records_streams=True).running() as gpu, nullcontext() if is_pooled else fresh_buffers(gpu):
        accelerator, model, optimizer = prepared_mlp(fields)
        train(accelerator, model, optimizer, range(6))
        before = gpu.withheld
        train(accelerator, model, optimizer, [6])
    assert not gpu.races
    return (gpu.withheld - before) / sum(parameter.nbytes for parameter in model.parameters())


@parameterized.expand([("bf16", 2, False), ("int4", LAYOUTS[0], False), ("int8", 3, False), ("no", 2, True)])
def test_a_host_that_runs_ahead_takes_no_new_buffers_under_record_stream(hook, size, sharded):
    fields = fields_for(hook, shard_gradients=sharded)
    assert max(on_ranks(withheld_in_a_step, fields, size=size)) == 0
    assert min(on_ranks(withheld_in_a_step, fields, False, size=size)) > 0.25


def read_too_early():
    with SimulatedGPU().running() as gpu, patch.object(Timestamp, "wait", lambda timestamp: None):
        HostCopy(torch.ones(3) + 1).get().tolist()
    return gpu.races


def test_a_planted_early_read_on_the_host_is_found():
    assert on_ranks(read_too_early)[0] == {"tolist on host may overtake to on default"}


def host_work(fields, planted=None):
    """In four steps from the first, of which three sample the error."""
    plants = {"item": lambda flat: flat.sum().item(), "pageable": lambda flat: torch.tensor([1], device=flat.device)}
    with SimulatedGPU().running() as gpu, gather_after(plants.get(planted, id)):
        accelerator, model, optimizer = prepared_mlp(fields)
        gpu.waits.clear()
        gpu.pageable.clear()
        train(accelerator, model, optimizer, range(4))
    return gpu.waits, gpu.pageable


# Of four steps, the third and the fourth read the counts of lost values that the step before shared.
EARLIER_SAMPLE = ["an event in clock"] * 2


@parameterized.expand([("fp16", 2), ("bf16", 3), ("int8", LAYOUTS[0]), ("int4", 2), ("int2", 3), ("int1", LAYOUTS[0])])
def test_a_step_waits_for_no_recent_work_and_copies_from_no_pageable_memory(hook, size):
    assert on_ranks(host_work, fields_for(hook), size=size)[0] == (EARLIER_SAMPLE * hook.startswith("int"), [])


def test_the_sharded_optimizer_waits_only_in_its_first_step_and_power_sgd_once_in_each():
    assert on_ranks(host_work, fields_for("int4", shard_gradients=True))[0] == (
        ["_local_scalar_dense in checks", *EARLIER_SAMPLE],
        [],
    )
    waits, pageable = on_ranks(host_work, fields_for("power_sgd"))[0]
    assert waits == ["_local_scalar_dense in bucket_hook", *["tolist in averager"] * 4]
    assert not pageable


def waits_for_what_is_over():
    with patch.object(Event, "query", return_value=True):
        return host_work(fields_for("int4"))


def test_a_step_does_not_even_wait_for_an_event_that_has_passed():
    assert on_ranks(waits_for_what_is_over)[0] == ([], [])


def test_a_planted_wait_or_pageable_copy_is_found():
    assert on_ranks(host_work, fields_for("int4"), "item", size=3)[0][0]
    assert on_ranks(host_work, fields_for("int4"), "pageable", size=3)[0][1]
