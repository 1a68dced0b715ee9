"""Checks of machines and backends that the features repeat with settings of their own."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from accelerate.comm_hooks.runtime.transport import Channel
from accelerate.utils import is_torch_version

from ..ranks import bytes_written, messages, on_ranks
from ..training import (
    Dictated,
    accelerator_for,
    backward,
    bucket_hook_of,
    fields_for,
    noise,
    prepared_mlp,
    relative_error,
    said_at_prepare,
    train,
    weights_of,
)


needs_2_16 = pytest.mark.skipif(is_torch_version("<", "2.16"), reason="uses what torch 2.16 has added")
needs_the_recorder = pytest.mark.skipif(is_torch_version("<", "2.13"), reason="reads gloo's flight recorder")


SHAPE = (1024, 640)


@contextmanager
def first_rank_in_a_collective():
    """Within the block, rank 0 has started an all-reduce that the other ranks join only afterwards."""
    for_leaving, value = dist.new_group(), torch.ones(1)
    work = dist.all_reduce(value, async_op=True) if dist.get_rank() == 0 else None
    yield
    dist.barrier(for_leaving)
    (work or dist.all_reduce(value, async_op=True)).wait()


def within(value, hook, **fields):
    return fields_for(hook, options={"within_node": value}, **fields)


def check_what_is_said(layout, fields, words):
    said = " ".join(on_ranks(said_at_prepare, fields, size=layout)[0])
    assert words in said and ("no effect" in said) == ("no effect" in words), said


def prepare_with_unlike_levels(hook, **fields):
    with pytest.raises(ValueError, match="different DDP communication settings.*within_node=flat"):
        prepared_mlp(within("flat" if dist.get_rank() else "exact", hook, **fields))


def traffic(fields):
    """Of a step that samples no error, in gradients' sizes: within the node, between nodes, and by the kernel."""
    accelerator, model = accelerator_for(fields), Dictated([torch.zeros(SHAPE)])
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    for _ in range(3):
        accelerator.comm_stats(reset=True)
        before = bytes_written()
        backward(model, [noise(SHAPE, dist.get_rank())])
        optimizer.step()
    stats = accelerator.comm_stats()
    assert stats["bytes_sent"] == stats["bytes_within_node"] + stats["bytes_between_nodes"]
    amounts = stats["bytes_within_node"], stats["bytes_between_nodes"], bytes_written() - before
    return torch.tensor(amounts) / model.module.weights[0].nbytes


def check_traffic(layout, fields, bits_within, bits_between):
    """Takes the bits a value that a machine's two ranks send each other, and those that leave it."""
    by_rank = on_ranks(traffic, fields, size=layout)
    inside, outside, written = (32 * sum(by_rank) / len(set(layout))).tolist()
    assert (inside, outside) == pytest.approx((bits_within, bits_between), rel=0.02), (inside, outside)
    assert inside + outside == pytest.approx(written, rel=0.03), (inside, outside, written)


def is_private_gloo(group, device):
    """Stands for `is_gloo`. What the hosts open for themselves is gloo on any backend."""
    return not isinstance(group, dist.ProcessGroup)


def as_if_not_gloo():
    stack = ExitStack()
    for module in ("runtime.transport", "ddp.observer"):
        stack.enter_context(patch(f"accelerate.comm_hooks.{module}.is_gloo", is_private_gloo))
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


def weights_as_if_on_a_device(fields):
    """gloo cannot send a device's tensors from one rank to another, so two levels use its collectives."""
    weights = []
    for context in (ExitStack(), patch.object(Channel, "sends_directly", return_value=False)):
        with context:
            accelerator, model, optimizer = prepared_mlp(fields)
            train(accelerator, model, optimizer, range(3))
            weights.append(weights_of(model))
    return relative_error(*weights)


def said_on_an_unknown_device(fields, module):
    with patch(f"accelerate.comm_hooks.{module}.can_be_timed", return_value=False), messages() as said:
        prepared_mlp(fields)
    return " ".join(said)
