"""What is particular to the two PowerSGD hooks."""

import inspect
import logging

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from accelerate.comm_hooks.config.table import HOOKS
from accelerate.comm_hooks.features.power_sgd.low_rank import next_start, orthonormalize, orthonormalize_each

from ...ranks import TWO_BY_TWO, counts_bytes, on_ranks
from ...runtime.checks import check_traffic, check_what_is_said, within
from ...training import (
    Dictated,
    accelerator_for,
    bucket_size,
    exchange,
    fields_for,
    flat,
    mean_gradient,
    noise,
    outputs,
    relative_error,
    said_at_prepare,
    the_same_everywhere,
)
from .traits import LOW_RANK


def test_the_line_at_the_start_names_the_options_and_the_warm_up():
    fields = {"comm_hook": "PowerSGD", "comm_wrapper": "bf16", "comm_state_option": "start_powerSGD_iter=7"}
    line = (
        "DDP communication hook: power_sgd (wrapper=bf16, matrix_approximation_rank=1, start_powerSGD_iter=7), "
        "set by Python; compression starts at step 7. Found 1 machine of 2 ranks."
    )
    assert on_ranks(said_at_prepare, fields) == [[line], []]


def test_it_has_a_bucket_size_of_its_own():
    assert on_ranks(bucket_size, "power_sgd")[0] == 12


def approximation_error(hook, rank, use_torchs):
    """On gradients that are mostly of rank 6, in one bucket, which is all that torch's hooks can do on gloo."""
    options = {"matrix_approximation_rank": rank, "start_powerSGD_iter": 2}
    fields = {"comm_hook": hook, "comm_state_option": options}
    if use_torchs:
        fields = {"comm_hook": powerSGD_hook.powerSGD_hook, "comm_state": powerSGD_hook.PowerSGDState(None, **options)}
    model = accelerator_for(fields).prepare(Dictated([torch.zeros(64, 64)]))
    signal = noise((64, 6), 1) * 0.7 ** torch.arange(6) @ noise((6, 64), 2)
    sent = [flat(exchange(model, [signal + 0.1 * noise((64, 64), step, dist.get_rank())])) for step in range(30)]
    return sum(relative_error(output, flat([signal])) for output in sent[2:]), relative_error(
        sum(sent) / 30, flat([signal])
    )


@parameterized.expand([(hook, rank) for hook in LOW_RANK for rank in (1, 4)])
def test_power_sgd_is_as_close_as_torchs(hook, rank):
    ours, torchs = (on_ranks(approximation_error, hook, rank, use_torchs)[0] for use_torchs in (False, True))
    assert ours[0] < 1.1 * torchs[0] and ours[1] < 1.2 * torchs[1]


def test_power_sgd_has_every_option_of_torchs_with_its_default():
    torchs = {name: p.default for name, p in inspect.signature(powerSGD_hook.PowerSGDState).parameters.items()}
    ours = HOOKS["power_sgd"].with_defaults({})
    assert {name: ours[name] for name in torchs} == {**torchs, "process_group": None}
    # Later features add options to every hook.
    assert ours.keys() - torchs.keys() <= HOOKS["fp16"].with_defaults({}).keys()


OPTIONS = [
    ({"use_error_feedback": False}, True),
    ({"warm_start": False}, True),
    ({"random_seed": 7}, True),
    ({"orthogonalization_epsilon": 0.5}, True),
    ({"min_compression_rate": 12}, True),
    ({"start_powerSGD_iter": 2}, True),
    ({"batch_tensors_with_same_shape": True}, False),
]


@parameterized.expand(OPTIONS)
def test_each_option_takes_effect(options, changes_result):
    changed = the_same_everywhere(on_ranks(outputs, fields_for("power_sgd", options=options)))
    assert (relative_error(changed, on_ranks(outputs, fields_for("power_sgd"))[0]) > 1e-3) == changes_result


def warm_up_errors(hook):
    sent = outputs(fields_for(hook, options={"start_powerSGD_iter": 2}))
    return [relative_error(output, mean_gradient(step)) for step, output in enumerate(sent)]


@parameterized.expand(LOW_RANK)
def test_compression_starts_at_the_announced_step(hook):
    errors = on_ranks(warm_up_errors, hook)[0]
    assert max(errors[:2]) < 1e-6 < 0.1 < errors[2]


def logged_lines():
    lines, logger = [], logging.getLogger("accelerate.comm_hooks.features.power_sgd.averager")
    logger.setLevel(logging.INFO)
    logger.filters = [lambda record: lines.append(record.getMessage())]
    outputs(fields_for("power_sgd", options={"compression_stats_logging_frequency": 2}), steps=5)
    logger.filters = []
    return lines


def test_compression_is_logged():
    assert on_ranks(logged_lines)[0] == [f"PowerSGD step {n}: 4520 matrix elements sent as 374." for n in (2, 4)]


def in_pairs():
    groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    pair = dist.get_rank() // 2
    sent = outputs(fields_for("power_sgd", lossless=True, options={"process_group": groups[pair]}), steps=2)
    return relative_error(sent[1], 2 * mean_gradient(1, (2 * pair, 2 * pair + 1)))


def test_process_group_chooses_who_is_averaged():
    assert max(on_ranks(in_pairs, size=4)) < 1e-4


@parameterized.expand(
    [
        ("power_sgd", "fp16", 300.0, 0),
        ("power_sgd", "fp16", 1e-7, 0),
        ("power_sgd", "fp16", 1e6, 0),
        ("power_sgd", "bf16", 1e-7, 0),
        ("power_sgd", "bf16", 1e6, 0),
        ("batched_power_sgd", "fp16", 1e-7, 0),
        ("batched_power_sgd", "fp16", 1e6, 0),
        ("batched_power_sgd", "bf16", 300.0, 0),
        # During the warm-up.
        ("power_sgd", "fp16", 1e-7, 9),
        ("power_sgd", "fp16", 1e6, 9),
        ("power_sgd", "bf16", 300.0, 9),
        ("batched_power_sgd", "fp16", 1e6, 9),
    ]
)
def test_wrappers_neither_overflow_nor_underflow(hook, wrapper, magnitude, start):
    fields = fields_for(hook, options={"start_powerSGD_iter": start})
    wrapped = the_same_everywhere(on_ranks(outputs, {**fields, "comm_wrapper": wrapper}, 2, magnitude))
    assert (
        1e-6
        < relative_error(wrapped, on_ranks(outputs, fields, 2, magnitude)[0])
        < {"fp16": 4e-3, "bf16": 3e-2}[wrapper]
    )


def test_it_rounds_nothing_within_a_machine():
    check_what_is_said(
        TWO_BY_TWO, within("int8", "power_sgd"), "`within_node=int8` has no effect: the hook is power_sgd"
    )


@counts_bytes
@pytest.mark.parametrize("wrapper, bits_within, bits_between", [("no", 64, 32), ("bf16", 32, 16)])
def test_a_machine_sends_one_copy_during_the_warm_up(wrapper, bits_within, bits_between):
    check_traffic(TWO_BY_TWO, {"comm_hook": "power_sgd", "comm_wrapper": wrapper}, bits_within, bits_between)


def test_low_rank_algebra_reads_no_value():
    factor = torch.empty(2, 9, device="meta")
    assert next_start(orthonormalize(factor, 1e-8), factor).shape == (2, 9)


@parameterized.expand([False, True])
def test_zero_and_dependent_factors_become_orthonormal(batch):
    factors = [torch.zeros(2, 9), torch.ones(3, 7), torch.arange(18.0).view(2, 9)]
    for factor, rows in zip(factors, orthonormalize_each(factors, 0, batch)):
        torch.testing.assert_close(rows @ rows.T, torch.eye(len(rows)))
        torch.testing.assert_close(factor @ rows.T @ rows, factor, atol=1e-4, rtol=0)
