"""What `prepare` says, refuses and sets up, on real ranks."""

import os
from dataclasses import dataclass
from typing import Any

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from accelerate import DistributedDataParallelKwargs
from accelerate.comm_hooks.config.environment import write_environment
from accelerate.comm_hooks.config.settings import CONFIG_FILE, ENVIRONMENT, FLAG
from accelerate.local_sgd import LocalSGD
from accelerate.utils import is_torch_version

from .ranks import (
    messages,
    on_ranks,
)
from .training import (
    accelerator_for,
    bucket_hook_of,
    bucket_size,
    flat,
    gradients_of,
    loss_on_batch,
    mlp,
    prepared_mlp,
    refusal,
    relative_error,
    said_at_prepare,
    train,
)


def test_one_line_on_the_main_rank():
    line = (
        "DDP communication hook: bf16 (exclude=['0']), set by Python; compression starts at step 0. "
        "Found 1 machine of 2 ranks."
    )
    assert on_ranks(said_at_prepare, {"comm_hook": "BF16", "comm_state_option": "exclude=0"}) == [[line], []]
    assert on_ranks(said_at_prepare, {}) == [[], []]


def said_when_set_by(source):
    write_environment({source: {"comm_hook": "fp16"}}, os.environ)
    return said_at_prepare(None)


@parameterized.expand([FLAG, ENVIRONMENT, CONFIG_FILE])
def test_the_line_names_where_the_launcher_found_the_hook(source):
    assert f"fp16, set by {source};" in on_ranks(said_when_set_by, source)[0][0]


@parameterized.expand(
    [
        ({"comm_wrapper": "fp16"}, {}, "no hook is set"),
        ({"comm_hook": "fp16", "comm_state_option": {"matrix_approximation_rank": 2}}, {}, "has no effect"),
        ({"comm_hook": "bf16", "comm_state": 1}, {}, "`comm_state` has no effect"),
        ({"comm_hook": "fp16"}, {"dtype": torch.bfloat16}, "16-bit already"),
        ({"comm_hook": "bf16", "static_graph": True}, {"gradient_accumulation_steps": 2}, "static_graph"),
    ]
)
def test_what_cannot_take_effect_warns_once(fields, keywords, words):
    assert sum(words in line for line in on_ranks(said_at_prepare, fields, **keywords)[0]) == 1


@parameterized.expand(
    [
        ([{"comm_hook": "bf16"}, {"comm_hook": "fp16"}], "rank 0: bf16; rank 1: fp16"),
        ([None, {"comm_hook": "fp16"}], "rank 0: no hook; rank 1: fp16"),
        ([{"comm_hook": "fp16"}, {"comm_hook": "fp16", "comm_state_option": "exclude=head"}], "exclude=['head']"),
        ([{"comm_hook": "bf16"}, {"comm_hook": "bf17"}], "Unknown DDP communication hook 'bf17'"),
        ([{"comm_hook": "no.such:hook"}] * 2, "Cannot import"),
        ([{"comm_hook": "math:pi"}] * 2, "function of (state, bucket)"),
    ]
)
def test_every_rank_raises(fields_by_rank, words):
    assert all(words in error for error in on_ranks(refusal, fields_by_rank))


def under_python_reducer():
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"), pytest.raises(ValueError, match="python_reducer"):
        accelerator_for("fp16").prepare(mlp())


def test_the_python_reducer_is_refused():
    on_ranks(under_python_reducer)


def accumulate_with_static_graph():
    accelerator, model, _ = prepared_mlp({"comm_hook": "bf16", "static_graph": True})
    with accelerator.no_sync(model), pytest.raises(RuntimeError, match="static_graph"):
        loss_on_batch(model, 0)


def test_a_static_graph_cannot_start_unsynchronised():
    on_ranks(accumulate_with_static_graph)


def under_local_sgd():
    accelerator, model, optimizer = prepared_mlp({"comm_hook": allreduce_hook})
    with messages() as said, LocalSGD(accelerator, model, 2):
        train(accelerator, model, optimizer, range(2))
    return said


def test_local_sgd_defeats_a_hook_of_the_users():
    assert on_ranks(under_local_sgd)[0] == ["The DDP communication hook allreduce_hook has no effect under LocalSGD."]


@parameterized.expand(
    [({}, 25), ("bf16", 4), ({"comm_hook": "bf16", "bucket_cap_mb": 25}, 25), ({"bucket_cap_mb": 3}, 3)]
)
def test_the_bucket_size_follows_the_hook_unless_given(fields, size):
    assert on_ranks(bucket_size, fields)[0] == size


def megabytes_by_bucket(fields):
    model = accelerator_for(fields).prepare(
        torch.nn.Sequential(*(torch.nn.Linear(256, 256, False) for _ in range(45)))
    )
    for _ in range(3):
        model(torch.ones(256)).sum().backward()
    return [
        sum(spec.parameter.nbytes for spec in layout.specs) / 2**20
        for layout in bucket_hook_of(model).layouts.values()
    ]


@pytest.mark.skipif(is_torch_version("<", "2.13"), reason="older versions may take one size only")
def test_the_first_buckets_are_small_unless_a_size_is_given():
    assert on_ranks(megabytes_by_bucket, "bf16")[0] == [0.25, 1, 2, 2, 4, 2]
    assert on_ranks(megabytes_by_bucket, {"comm_hook": "bf16", "bucket_cap_mb": 4})[0] == [4, 4, 3.25]


def registered_by_hand():
    plain, hooked = DistributedDataParallel(mlp()), DistributedDataParallel(mlp())
    DistributedDataParallelKwargs(comm_hook="bf16").register_comm_hook(hooked)
    for model in (plain, hooked):
        loss_on_batch(model, 0).backward()
    return relative_error(flat(gradients_of(hooked)), flat(gradients_of(plain)))


def test_the_handler_registers_on_any_ddp_model():
    assert 1e-4 < on_ranks(registered_by_hand)[0] < 0.01


@dataclass
class WithGroup(DistributedDataParallelKwargs):
    process_group: Any = None


def averaged_in_pairs():
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][dist.get_rank() // 2]
    accelerator = accelerator_for("bf16", kwargs_handlers=[WithGroup(process_group=group)])
    model = accelerator.prepare(mlp())
    loss_on_batch(model, 0).backward()
    assert accelerator.comm_stats()["compression_ratio"] > 1.9
    return flat(gradients_of(model)).sum().item()


def test_a_subclass_may_name_ddps_process_group():
    sums = on_ranks(averaged_in_pairs, size=4)
    assert sums[0] == sums[1] != sums[2] == sums[3]
