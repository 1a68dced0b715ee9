"""
The paths that other backends take: the calling thread, DDP's own group, and the backend's all-to-all and all-gather.
The collectives are real, and gloo's. Only the hooks' question whether this is gloo gets another answer.
"""

from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from parameterized import parameterized

from accelerate import Accelerator
from accelerate.comm_hooks.runtime.transport import Subgroup

from ..ranks import LAYOUTS, count_of, messages, on_ranks
from ..training import (
    ALL_HOOKS,
    bucket_hook_of,
    fields_for,
    loss_on_batch,
    prepared_mlp,
    relative_error,
    train,
    weights_of,
)


def as_if_not_gloo():
    stack = ExitStack()
    for module in ("runtime.gloo", "runtime.transport"):
        stack.enter_context(patch(f"accelerate.comm_hooks.{module}.is_gloo", return_value=False))
    return stack


def distance_between_paths(fields):
    weights = []
    for context in (ExitStack, as_if_not_gloo):
        with context():
            accelerator, model, optimizer = prepared_mlp({**fields, "find_unused_parameters": True}, torch.optim.SGD)
            train(accelerator, model, optimizer, range(4))
            assert accelerator.comm_stats()["steps"] == 4
            assert bucket_hook_of(model).pipeline.threaded == (context is ExitStack)
            weights.append(weights_of(model))
    return relative_error(*weights)


@parameterized.expand(
    [(hook, 2 + (row + sharded) % 2, sharded) for row, hook in enumerate(ALL_HOOKS) for sharded in (False, True)]
    + [
        (hook, LAYOUTS[(row + sharded) % 2], sharded)
        for row, hook in enumerate(("bf16", "int4", "power_sgd"))
        for sharded in (False, True)
    ]
)
def test_both_paths_give_the_same_weights(hook, size, sharded):
    distances = on_ranks(distance_between_paths, fields_for(hook, shard_optimizer=sharded), size=size)
    assert distances == [0] * count_of(size)


def weights_as_if_on_a_device(fields):
    """gloo cannot send a device's tensors from one rank to another, so two levels use its all-to-all."""
    weights = []
    for context in (ExitStack(), patch.object(Subgroup, "sends_directly", return_value=False)):
        with context:
            accelerator, model, optimizer = prepared_mlp(fields)
            train(accelerator, model, optimizer, range(3))
            weights.append(weights_of(model))
    return torch.equal(*weights)


@parameterized.expand([("int4", False), ("fp16", True)])
def test_two_levels_need_no_direct_sends(hook, sharded):
    assert all(on_ranks(weights_as_if_on_a_device, fields_for(hook, shard_optimizer=sharded), size=LAYOUTS[1]))


def buckets_after_a_failure():
    with as_if_not_gloo():
        model = prepared_mlp(fields_for("int8"))[1]
    for step in range(2):
        loss_on_batch(model, step).backward()
    bucket_hook_of(model).averager.reduce = lambda bucket: 1 / 0
    reached = []
    next(model.parameters()).register_hook(reached.append)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        loss_on_batch(model, 2).backward()
    return len(reached)


def test_a_failure_ends_backward_before_another_collective():
    assert on_ranks(buckets_after_a_failure) == [0, 0]


def where_state_is_loaded(fields, folder):
    accelerator = prepared_mlp(fields)[0]
    with (
        patch.object(Accelerator, "multi_device", True),
        patch("accelerate.accelerator.load_accelerator_state", return_value={}) as load,
    ):
        accelerator.load_state(folder)
    return {"cpu", "on_device"} & {argument for argument in load.call_args.args if isinstance(argument, str)}


@pytest.mark.parametrize("sharded, place", [(True, "cpu"), (False, "on_device")])
def test_a_sharded_optimizers_whole_state_never_reaches_a_device(sharded, place, tmp_path):
    assert on_ranks(where_state_is_loaded, {"shard_optimizer": sharded}, str(tmp_path))[0] == {place}


def said_on_an_unknown_device(fields, module):
    with patch(f"accelerate.comm_hooks.{module}.is_supported", return_value=False), messages() as said:
        prepared_mlp(fields)
    return " ".join(said)


@parameterized.expand(
    [
        ("auto", "strategies.caveats", "cannot time"),
        ("power_sgd", "runtime.state_server", "Saving"),
        ({"shard_optimizer": True}, "runtime.state_server", "Saving"),
    ]
)
def test_what_needs_streams_warns_without_them(fields, module, words):
    assert words in on_ranks(said_on_an_unknown_device, fields, module)[0]
