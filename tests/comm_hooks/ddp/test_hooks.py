"""What is particular to each hook."""

import logging

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from accelerate.comm_hooks.config.table import HOOKS

from ..features.quantization.traits import CODECS
from ..models import Tied
from ..ranks import messages, on_ranks
from ..training import (
    ALL_HOOKS,
    LOW_RANK,
    SHAPES,
    Dictated,
    accelerator_for,
    dictated,
    exchange,
    fields_for,
    flat,
    gradients_of,
    loss_on_batch,
    mean_gradient,
    noise,
    own_gradients,
    relative_error,
    residual_of,
    the_same_everywhere,
)


def outputs(fields, steps=3, magnitude=1.0):
    model = dictated(fields)[1]
    return torch.stack([flat(exchange(model, [g * magnitude for g in own_gradients(step)])) for step in range(steps)])


@parameterized.expand([(hook, size) for hook in ("fp16", "bf16") for size in (2, 3)])
def test_casts_equal_torchs_bit_for_bit(hook, size):
    torchs = getattr(default_hooks, f"{hook}_compress_hook")
    the_same_everywhere([on_ranks(outputs, fields_for(choice), size=size)[0] for choice in (hook, torchs)])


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


@parameterized.expand(CODECS)
def test_random_seed_changes_the_draws(hook):
    default, same, other = (
        on_ranks(outputs, fields_for(hook, options=options))[0]
        for options in ({}, {"random_seed": 0}, {"random_seed": 7})
    )
    assert torch.equal(default, same) and relative_error(other, default) > CODECS[hook].typical_error / 4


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
    import inspect

    torchs = {name: p.default for name, p in inspect.signature(powerSGD_hook.PowerSGDState).parameters.items()}
    assert HOOKS["power_sgd"].with_defaults({}) == {
        **torchs,
        "process_group": None,
        "exclude": (),
        "within_node": "exact",
    }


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


WRAPPED = [(h, w, m, s) for h in LOW_RANK for w in ("fp16", "bf16") for m in (300.0, 1e-7, 1e6) for s in (0, 9)]


@parameterized.expand(WRAPPED)
def test_wrappers_neither_overflow_nor_underflow(hook, wrapper, magnitude, start):
    fields = fields_for(hook, options={"start_powerSGD_iter": start})
    wrapped = the_same_everywhere(on_ranks(outputs, {**fields, "comm_wrapper": wrapper}, 2, magnitude))
    assert (
        1e-6
        < relative_error(wrapped, on_ranks(outputs, fields, 2, magnitude)[0])
        < {"fp16": 4e-3, "bf16": 3e-2}[wrapper]
    )


def rarely_used(hook, view):
    """Gradients pile up over backwards, so that an unused parameter's is not zero."""
    _, model, optimizer = dictated(fields_for(hook, find_unused_parameters=True, gradient_as_bucket_view=view))
    expected = 0
    for step in range(7):
        users = [(0, 1), (), (1,), ()][step % 4]
        given = [
            [g if i != 2 or rank in users else None for i, g in enumerate(own_gradients(step, rank))]
            for rank in (0, 1)
        ]
        model(given[dist.get_rank()]).backward()
        expected += sum(flat(torch.zeros(SHAPES[2]) if g is None else g for g in own) for own in given) / 2
    return relative_error(flat(gradients_of(model)) + residual_of(optimizer), expected)


@parameterized.expand([(hook, view) for hook in LOW_RANK for view in (False, True)])
def test_an_unused_branch_loses_no_residual(hook, view):
    assert max(on_ranks(rarely_used, hook, view)) < 1e-4


def excluding(hook):
    sent = outputs(fields_for(hook, options={"exclude": ["weights.2"]}))[-1].split([1320, 7, 3200, 1500])
    exact = mean_gradient(2, range(dist.get_world_size())).split([1320, 7, 3200, 1500])
    return list(map(relative_error, sent, exact))


@parameterized.expand([(hook, size) for hook in ALL_HOOKS for size in (2, 3)])
def test_excluded_parameters_go_exact(hook, size):
    errors = on_ranks(excluding, hook, size=size)[0]
    assert errors[2] < 1e-6 and errors[0] > 1e-5
    assert not hook.startswith("int") or errors[1] < 1e-6


def tied_error(pattern):
    results = []
    with messages() as said:
        for fields in (fields_for("int4", options={"exclude": pattern}), {}):
            model = accelerator_for(fields).prepare(Tied())
            loss_on_batch(model, 0).backward()
            results.append(flat(gradients_of(model)))
    return relative_error(*results), [line for line in said if "matches no" in line]


@parameterized.expand(
    [("embedding", True), ("head.weight", True), ("*emb*", True), ("module.head.*", True), ("embed", False)]
)
def test_patterns_match_any_name_of_a_parameter_or_warn(pattern, matches):
    error, warned = on_ranks(tied_error, pattern)[0]
    assert (error < 1e-6, len(warned)) == (matches, not matches)


def scaled_hook(factor, bucket):
    return dist.all_reduce(bucket.buffer().mul_(factor or 1), async_op=True).get_future().then(lambda f: f.value()[0])


def own_hook_error(fields, factor):
    return relative_error(outputs(fields)[2], factor * mean_gradient(2))


@parameterized.expand(
    [
        ({"comm_hook": scaled_hook, "comm_state": 3}, 6, 0),
        ({"comm_hook": f"{__name__}:scaled_hook"}, 2, 0),
        ({"comm_hook": scaled_hook, "comm_wrapper": "bf16"}, 2, 1e-2),
        ({"comm_hook": scaled_hook, "comm_wrapper": default_hooks.fp16_compress_wrapper}, 2, 1e-3),
    ]
)
def test_a_users_own_hook_runs(fields, factor, rounding):
    assert rounding / 100 <= on_ranks(own_hook_error, fields, factor)[0] < rounding + 1e-6
