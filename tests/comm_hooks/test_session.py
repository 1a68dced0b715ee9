"""What `prepare` says, refuses and sets up, on real ranks."""

from dataclasses import dataclass
from typing import Any

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch.nn.parallel import DistributedDataParallel

from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.local_sgd import LocalSGD
from accelerate.utils import is_torch_version

from .ranks import messages, on_ranks
from .training import (
    accelerator_for,
    bucket_hook_of,
    flat,
    gradients_of,
    loss_on_batch,
    mlp,
    prepared_mlp,
    relative_error,
    train,
)


def said_at_prepare(fields, dtype=torch.float32, **keywords):
    with messages() as said:
        accelerator = accelerator_for(fields, **keywords)
        accelerator.prepare(mlp(dtype), mlp(dtype))
    return said


def test_one_line_on_the_main_rank():
    fields = {"comm_hook": "PowerSGD", "comm_wrapper": "bf16", "comm_state_option": "start_powerSGD_iter=7"}
    line = (
        "DDP communication hook: power_sgd (wrapper=bf16, matrix_approximation_rank=1, start_powerSGD_iter=7), "
        "set by Python; compression starts at step 7. Found 1 machine of 2 ranks."
    )
    assert on_ranks(said_at_prepare, fields) == [[line], []]
    assert on_ranks(said_at_prepare, {}) == [[], []]


@parameterized.expand(
    [
        ({"comm_wrapper": "fp16"}, {}, "no hook is set"),
        ({"comm_hook": "fp16", "comm_state_option": {"matrix_approximation_rank": 2}}, {}, "has no effect"),
        ({"comm_hook": "int8", "comm_state": 1}, {}, "`comm_state` has no effect"),
        ({"comm_hook": "fp16"}, {"dtype": torch.bfloat16}, "16-bit already"),
        ({"comm_hook": "int8", "static_graph": True}, {"gradient_accumulation_steps": 2}, "static_graph"),
    ]
)
def test_what_cannot_take_effect_warns_once(fields, keywords, words):
    assert sum(words in line for line in on_ranks(said_at_prepare, fields, **keywords)[0]) == 1


def refusal(fields_by_rank):
    accelerator = Accelerator(cpu=True, kwargs_handlers=[DistributedDataParallelKwargs()])
    if fields_by_rank[dist.get_rank()] is None:
        accelerator.ddp_handler = None
    for name, value in (fields_by_rank[dist.get_rank()] or {}).items():
        setattr(accelerator.ddp_handler, name, value)
    with pytest.raises(ValueError) as caught:
        accelerator.prepare(mlp())
    return str(caught.value)


@parameterized.expand(
    [
        ([{"comm_hook": "int8"}, {"comm_hook": "fp16"}], "rank 0: int8; rank 1: fp16"),
        ([None, {"comm_hook": "fp16"}], "rank 0: no hook; rank 1: fp16"),
        ([{"comm_hook": "int2"}, {"comm_hook": "int2", "comm_state_option": {"random_seed": 1}}], "random_seed=1"),
        ([{"shard_optimizer": True}, {}], "rank 0: no hook with shard_optimizer"),
        ([{"comm_hook": "int8"}, {"comm_hook": "int7"}], "Unknown DDP communication hook 'int7'"),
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
    accelerator, model, _ = prepared_mlp({"comm_hook": "int8", "static_graph": True})
    with accelerator.no_sync(model), pytest.raises(RuntimeError, match="static_graph"):
        loss_on_batch(model, 0)


def test_a_static_graph_cannot_start_unsynchronised():
    on_ranks(accumulate_with_static_graph)


def under_local_sgd():
    accelerator, model, optimizer = prepared_mlp("int8")
    with messages() as said, LocalSGD(accelerator, model, 2):
        train(accelerator, model, optimizer, range(2))
    accelerator, model, _ = prepared_mlp({"shard_optimizer": True})
    with pytest.raises(ValueError, match="LocalSGD"):
        LocalSGD(accelerator, model, 2)
    return said


def test_local_sgd():
    assert on_ranks(under_local_sgd)[0] == ["The DDP communication hook int8 has no effect under LocalSGD."]


def bucket_sizes():
    choices = [{}, "int4", "power_sgd", {"comm_hook": "int4", "bucket_cap_mb": 25}, {"bucket_cap_mb": 3}]
    return [accelerator_for(fields).prepare(mlp()).bucket_bytes_cap / 2**20 for fields in choices]


def test_the_bucket_size_follows_the_hook_unless_given():
    assert on_ranks(bucket_sizes)[0] == [25, 4, 12, 25, 3]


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
    assert on_ranks(megabytes_by_bucket, "int4")[0] == [0.25, 1, 2, 2, 4, 2]
    assert on_ranks(megabytes_by_bucket, {"comm_hook": "int4", "bucket_cap_mb": 4})[0] == [4, 4, 3.25]


def registered_by_hand():
    plain, hooked = DistributedDataParallel(mlp()), DistributedDataParallel(mlp())
    DistributedDataParallelKwargs(comm_hook="int8").register_comm_hook(hooked)
    for model in (plain, hooked):
        loss_on_batch(model, 0).backward()
    return relative_error(flat(gradients_of(hooked)), flat(gradients_of(plain)))


def test_the_handler_registers_on_any_ddp_model():
    assert 1e-4 < on_ranks(registered_by_hand)[0] < 0.02


@dataclass
class WithGroup(DistributedDataParallelKwargs):
    process_group: Any = None


def averaged_in_pairs():
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][dist.get_rank() // 2]
    accelerator = accelerator_for("int8", kwargs_handlers=[WithGroup(process_group=group)])
    model = accelerator.prepare(mlp())
    loss_on_batch(model, 0).backward()
    assert accelerator.comm_stats()["compression_ratio"] > 2
    return flat(gradients_of(model)).sum().item()


def test_a_subclass_may_name_ddps_process_group():
    sums = on_ranks(averaged_in_pairs, size=4)
    assert sums[0] == sums[1] != sums[2] == sums[3]


def can_consolidate():
    choices = ({}, "int8", {"shard_optimizer": True})
    return [hasattr(prepared_mlp(fields)[2], "consolidate_state_dict") for fields in choices]


def test_only_a_sharded_optimizer_offers_to_consolidate():
    assert on_ranks(can_consolidate)[0] == [False, False, True]
