"""What is particular to the INT hooks, on real ranks."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized

from accelerate.comm_hooks.collectives import encoded, hierarchical
from accelerate.comm_hooks.collectives.segment import Segment
from accelerate.comm_hooks.config.table import HOOKS
from accelerate.comm_hooks.runtime.executor import as_one_job
from accelerate.comm_hooks.runtime.transport import Transport

from ...checkpoint.runs import leg
from ...collectives.checks import check_rounding_within_a_node
from ...ddp.checks import check_all_learn_of_a_kill, check_survivors_raise, errors_with_an_exclusion, exchange_steps
from ...measuring import errors_beside_a_large_column
from ...ranks import THREE_BY_TWO, TWO_BY_TWO, UNEQUAL, counts_bytes, on_ranks
from ...runtime.checks import check_traffic, weights_as_if_on_a_device, within
from ...training import ERROR, Dictated, accelerator_for, exchange, fields_for, noise, outputs, relative_error
from .traits import CODECS


# Larger than a job, so that it is cut into several.
LARGE = (1280, 2048)


def squared_error(hook):
    model = accelerator_for(fields_for(hook)).prepare(Dictated([torch.zeros(LARGE)]))
    exact = sum(noise(LARGE, rank) for rank in range(dist.get_world_size())) / dist.get_world_size()
    return relative_error(exchange(model, [noise(LARGE, dist.get_rank())])[0], exact) ** 2


@parameterized.expand([(hook, size) for hook in CODECS for size in (2, 4)])
def test_two_ranks_round_once_and_more_round_twice(hook, size):
    there, back = (CODECS[name].typical_error ** 2 for name in (hook, "int2" if hook == "int1" else hook))
    expected = there if size == 2 else (1 + there) * (1 + back) - 1
    assert on_ranks(squared_error, hook, size=size)[0] == pytest.approx(expected, rel=0.05)


def squared_error_of_equal_gradients(hook):
    model, gradient = accelerator_for(fields_for(hook)).prepare(Dictated([torch.zeros(256, 512)])), noise((256, 512))
    return relative_error(exchange(model, [gradient])[0], gradient) ** 2


@parameterized.expand([(hook, size) for hook in CODECS for size in (2, TWO_BY_TWO)])
def test_two_senders_round_equal_gradients_independently_and_so_halve_the_squared_error(hook, size):
    found = on_ranks(squared_error_of_equal_gradients, hook, size=size)[0]
    assert found == pytest.approx(CODECS[hook].typical_error ** 2 / 2, rel=0.1)


def transfers_started_at_each_wait():
    sent, started, flat = [], [], noise((5 * 256 * 256,), dist.get_rank())
    transport = Transport(dist.group.WORLD, count=lambda *amounts: sent.append(amounts))
    collective = encoded.EncodedCollective(transport, HOOKS["int4"].implementation()())
    with patch.object(encoded, "_CPU_JOB", 256 * 256):
        for work in as_one_job(collective.all_reduce(flat, (Segment(0, (5 * 256, 256), 0),))):
            started += [len(sent)] * bool(work)
            work.wait()
    return started


def test_two_ranks_keep_two_more_transfers_queued_against_latency():
    assert on_ranks(transfers_started_at_each_wait) == [[3, 4, 5, 5, 5]] * 2


@parameterized.expand(CODECS)
def test_random_seed_changes_the_draws(hook):
    default, same, other = (
        on_ranks(outputs, fields_for(hook, options=options))[0]
        for options in ({}, {"random_seed": 0}, {"random_seed": 7})
    )
    assert torch.equal(default, same) and relative_error(other, default) > CODECS[hook].typical_error / 4


@parameterized.expand([("int8", 2), ("int4", 3), ("int2", 2), ("int1", 3)])
def test_short_vectors_go_exact(hook, size):
    assert on_ranks(errors_with_an_exclusion, hook, size=size)[0][1] < 1e-6


def test_small_columns_beside_a_large_one_keep_their_gradient():
    assert 0.01 < on_ranks(errors_beside_a_large_column, fields_for("int8"))[0]["worst_tensor_error"] < 0.06


def run_in_small_jobs(*arguments):
    with patch.object(encoded, "_CPU_JOB", 2**18), patch.object(hierarchical, "_CPU_JOB", 2**17):
        return exchange_steps(*arguments, scales=(1, 1))


@pytest.mark.parametrize(
    "hook, size", [("int8", 3), ("int4", 3), ("int2", 3), ("int1", 3), ("int2", TWO_BY_TWO), ("int1", THREE_BY_TWO)]
)
def test_buckets_do_not_matter_when_one_is_cut_into_jobs(hook, size):
    parameters = [(shape, torch.float32, "dense") for shape in [(530, 769), (64,), (300, 260), (5,), (2000,)]]
    first, second = (on_ranks(run_in_small_jobs, hook, parameters, bucket, size=size)[0] for bucket in (1e-6, 25))
    assert torch.equal(first["outputs"], second["outputs"])
    assert relative_error(first["outputs"].sum(0), first["exact"]) < ERROR[hook]


@pytest.mark.parametrize("hook, layout", [("int2", TWO_BY_TWO), ("int1", THREE_BY_TWO), ("int4", UNEQUAL)])
def test_a_resume_on_the_same_machines_is_exact(hook, layout, tmp_path):
    fields = fields_for(hook, options={"within_node": "int8"})
    on_ranks(leg, fields, range(3), save=tmp_path, size=layout)
    resumed, straight = (
        on_ranks(leg, fields, range(3, 6), tmp_path, size=layout),
        on_ranks(leg, fields, range(6), size=layout),
    )
    assert torch.equal(resumed[0]["weights"], straight[0]["weights"])


@parameterized.expand(
    [
        ("int8", "exact", "abba", "all_reduce"),
        ("int8", "exact", "abba", "reduce_scatter"),
        ("fp16", "int8", "abba", "reduce_scatter"),
        ("int8", "int8", THREE_BY_TWO, "all_reduce"),
    ]
)
def test_two_levels_round_within_a_node_only_as_asked(name, within_node, layout, method):
    check_rounding_within_a_node(name, within_node, layout, method)


@counts_bytes
@pytest.mark.parametrize(
    "layout, fields, bits_within, bits_between",
    [
        (TWO_BY_TWO, within("exact", "int4"), 32 + 2 * 4.2, 4.2),
        (TWO_BY_TWO, within("bf16", "int2"), 16 + 2 * 2.15, 2.15),
        (TWO_BY_TWO, within("flat", "int4"), 4.2, 2 * 4.2),
        (THREE_BY_TWO, within("exact", "int8"), 32 + 8.15, 4 / 3 * 8.15),
    ],
)
def test_a_machine_sends_one_copy(layout, fields, bits_within, bits_between):
    check_traffic(layout, fields, bits_within, bits_between)


def test_two_levels_need_no_direct_sends():
    assert all(on_ranks(weights_as_if_on_a_device, fields_for("int4"), size=THREE_BY_TWO))


def test_survivors_raise():
    check_survivors_raise(fields_for("int4"), "raise")


def test_ranks_that_never_talk_to_a_killed_one_raise_too(tmp_path):
    check_all_learn_of_a_kill(fields_for("int4"), THREE_BY_TWO, tmp_path)
