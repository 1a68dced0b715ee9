"""The engine's five invariants, over shapes, types, strides and bucket layouts."""

import math
import random
from unittest.mock import patch

import numpy
import pytest
import torch
import torch.distributed as dist

from accelerate.comm_hooks.collectives import encoded, hierarchical

from ..properties import given, settings, st
from ..ranks import LAYOUTS, on_ranks
from ..training import (
    ALL_HOOKS,
    ERROR,
    LOW_RANK,
    Dictated,
    accelerator_for,
    exchange,
    fields_for,
    flat,
    noise,
    relative_error,
    residual_of,
    the_same_everywhere,
)


def parameter_lists(*dtypes):
    shapes = st.sampled_from(
        [(), (0,), (1,), (5, 3), (64,), (1023,), (1024,), (33, 47), (64, 64), (3, 17, 5, 9), (4099,)]
    )
    parameters = st.tuples(shapes, st.sampled_from(dtypes), st.sampled_from(["dense", "reversed", "strided"]))
    return st.lists(parameters, min_size=1, max_size=5).map(lambda drawn: [((41, 50), dtypes[0], "dense"), *drawn])


ANY_TYPE = parameter_lists(torch.float32, torch.float64, torch.bfloat16, torch.float16)
WIDE_TYPES = parameter_lists(torch.float32, torch.float64)
BUCKETS = st.sampled_from([1e-6, 0.004, 0.02, 25])
SIZES = st.sampled_from([2, 3, *LAYOUTS[:2]])
every_hook = pytest.mark.parametrize("hook", ALL_HOOKS)
quick = settings(max_examples=5)


def build(shape, dtype, strides):
    if strides == "reversed":
        return torch.zeros(shape[::-1], dtype=dtype).permute(list(reversed(range(len(shape)))))
    return torch.zeros(*shape, 2, dtype=dtype)[..., 0] if strides == "strided" else torch.zeros(shape, dtype=dtype)


def generators():
    return torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()


def run(hook, parameters, bucket, fault=None, scales=(1, 1, 1)):
    """Three steps. `fault` adds one in between, with a non-finite value on the last rank."""
    torch.manual_seed(dist.get_rank())
    untouched = generators()
    accelerator = accelerator_for(fields_for(hook, bucket_cap_mb=bucket, find_unused_parameters=bucket == 0.02))
    model = Dictated([build(*parameter) for parameter in parameters])
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))

    def inputs(step, rank):
        return [noise(shape, step, rank, i).to(dtype) for i, (shape, dtype, _) in enumerate(parameters)]

    outputs = []
    for step, scale in enumerate(scales):
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        if fault is not None and step == 2:
            gradients = [gradient for gradient in inputs(9, dist.get_rank())]
            index = [i for i, gradient in enumerate(gradients) if gradient.numel()][fault[0]]
            if dist.get_rank() == dist.get_world_size() - 1:
                gradients[index].view(-1)[-1] = fault[1]
            assert not exchange(model, gradients, scale)[index].isfinite().all()
        outputs.append(flat(exchange(model, inputs(step, dist.get_rank()), scale)) / scale)
    assert generators() == untouched
    ranks = range(dist.get_world_size())
    exact = sum(flat(inputs(step, rank)) for step in range(len(scales)) for rank in ranks) / len(ranks)
    return {"outputs": torch.stack(outputs), "residual": residual_of(optimizer), "exact": exact}


@every_hook
@quick
@given(parameters=ANY_TYPE, bucket=BUCKETS, size=SIZES)
def test_ranks_agree_nothing_is_lost_and_no_generator_moves(hook, parameters, bucket, size):
    result = the_same_everywhere(on_ranks(run, hook, parameters, bucket, size=size))
    rounding = 0.01 * any(dtype.itemsize == 2 for _, dtype, _ in parameters)
    assert relative_error(result["outputs"].sum(0) + result["residual"], result["exact"]) < ERROR[hook] + rounding


@pytest.mark.parametrize("hook", [hook for hook in ALL_HOOKS if hook != "batched_power_sgd"])
@quick
@given(data=st.data(), buckets=st.lists(BUCKETS, min_size=2, max_size=2, unique=True), size=SIZES)
def test_buckets_do_not_matter(hook, data, buckets, size):
    bit_for_bit = hook not in ("fp16", "bf16", *LOW_RANK)
    parameters = data.draw(ANY_TYPE if bit_for_bit else WIDE_TYPES)
    first, second = (on_ranks(run, hook, parameters, bucket, size=size)[0]["outputs"] for bucket in buckets)
    assert relative_error(first, second) <= (0 if bit_for_bit else ERROR[hook])


def run_in_small_jobs(*arguments):
    with patch.object(encoded, "_CPU_JOB", 2**18), patch.object(hierarchical, "_CPU_JOB", 2**17):
        return run(*arguments, scales=(1, 1))


@pytest.mark.parametrize(
    "hook, size", [("int8", 3), ("int4", 3), ("int2", 3), ("int1", 3), ("int2", LAYOUTS[0]), ("int1", LAYOUTS[1])]
)
def test_buckets_do_not_matter_when_one_is_cut_into_jobs(hook, size):
    parameters = [(shape, torch.float32, "dense") for shape in [(530, 769), (64,), (300, 260), (5,), (2000,)]]
    first, second = (on_ranks(run_in_small_jobs, hook, parameters, bucket, size=size)[0] for bucket in (1e-6, 25))
    assert torch.equal(first["outputs"], second["outputs"])
    assert relative_error(first["outputs"].sum(0), first["exact"]) < ERROR[hook]


@every_hook
@quick
@given(
    parameters=ANY_TYPE,
    bucket=BUCKETS,
    fault=st.tuples(st.sampled_from([0, -1]), st.sampled_from([math.inf, -math.inf, math.nan])),
)
def test_a_fault_reaches_every_rank_and_leaves_no_trace(hook, parameters, bucket, fault):
    the_same_everywhere(
        [on_ranks(run, hook, parameters, bucket, fault)[0], on_ranks(run, hook, parameters, bucket)[0]]
    )


@pytest.mark.parametrize("hook", LOW_RANK)
@quick
@given(parameters=WIDE_TYPES, bucket=BUCKETS, scales=st.tuples(*[st.sampled_from([0.25, 3.0, 65536.0])] * 3))
def test_state_is_free_of_the_loss_scale(hook, parameters, bucket, scales):
    scaled, plain = (
        on_ranks(run, hook, parameters, bucket, scales=scales)[0],
        on_ranks(run, hook, parameters, bucket)[0],
    )
    assert relative_error(scaled["residual"], plain["residual"]) < 1e-3
