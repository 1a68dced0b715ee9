"""FSDP2 and the hooks on simulated streams: no race, and no wait on the host."""

from contextlib import ExitStack
from unittest.mock import patch

import pytest
from parameterized import parameterized

from accelerate.comm_hooks.collectives import encoded, hierarchical
from accelerate.test_utils.scripts.check_fsdp2_hooks import train_with_everything

from ..features.fsdp2.sharding import fields_of, needs_2_16, needs_hooks, prepared_net, train, under_fsdp2
from ..ranks import LAYOUTS, count_of, on_ranks


pytest.importorskip("numba")
pytest.importorskip("triton")
from .simulation import Pending, SimulatedGPU  # noqa: E402


pytestmark = needs_hooks


@under_fsdp2
def races_in(fields, is_awaited=True, replicas=1):
    with ExitStack() as stack:
        gpu = stack.enter_context(SimulatedGPU().running())
        for module in (encoded, hierarchical):
            stack.enter_context(patch.object(module, "DEVICE_JOB", 2**12))
        if not is_awaited:
            stack.enter_context(patch.object(Pending, "wait", lambda pending: pending.work.wait()))
        train_with_everything(fields, replicas=replicas)
    assert gpu.launches["triton"]
    return sorted(gpu.races)


@parameterized.expand([("int4", "int8", LAYOUTS[0]), ("fp16", "exact", 3), ("auto", "int8", 2)])
def test_no_use_of_memory_can_overtake_another(hook, weights, size):
    assert on_ranks(races_in, fields_of(hook, weights=weights), size=size) == [[]] * count_of(size)


@needs_2_16
@pytest.mark.parametrize("size, replicas", [(LAYOUTS[0], 2), (4, 2), (2, 2)], ids=["2x2", "one_machine", "no_shards"])
def test_nor_can_one_under_hsdp(size, replicas):
    assert on_ranks(races_in, fields_of("int4"), replicas=replicas, size=size) == [[]] * count_of(size)


def test_a_planted_race_is_found():
    races = on_ranks(races_in, fields_of("int4"), False)[0]
    assert any("triton on FSDP2's may overtake alltoall_base_ on nccl" in race for race in races)


@under_fsdp2
def host_work():
    with SimulatedGPU().running() as gpu:
        run = prepared_net(fields_of("int4", weights="int8"))
        gpu.waits.clear()
        gpu.pageable.clear()
        train(*run, range(3))
    return gpu.waits, gpu.pageable


def test_a_step_waits_only_for_an_earlier_sample_and_copies_from_no_pageable_memory():
    assert on_ranks(host_work)[0] == (["an event in clock"], [])
