"""A step that is being captured in a CUDA graph, on simulated streams."""

from contextlib import nullcontext

import pytest
import torch
from parameterized import parameterized

from accelerate.comm_hooks.runtime.clock import HostCopy

from ..ranks import TWO_BY_TWO, on_ranks
from ..training import fields_for, flat, loss_on_batch, prepared_mlp, relative_error, train


pytest.importorskip("numba")
pytest.importorskip("triton")
from .simulation import SimulatedGPU  # noqa: E402


def captured_step(fields, passes=1, planted=False):
    """What would break the capture of the fourth step, which is due a sample, and its gradients beside eager ones."""
    results = []
    for captures in (True, False):
        with SimulatedGPU().running() as gpu:
            accelerator, model, optimizer = prepared_mlp(fields, torch.optim.SGD)
            train(accelerator, model, optimizer, range(3))
            with gpu.capturing() if captures else nullcontext() as broken:
                for _ in range(passes):
                    loss_on_batch(model, 3).backward()
                optimizer.step()
                if planted:
                    HostCopy(torch.ones(1)).get()
            assert not gpu.races and accelerator.comm_stats()["steps"] == 3 + passes
            results.append((broken, flat([parameter.grad for parameter in model.parameters()])))
    (broken, captured), (_, eager) = results
    return broken, relative_error(captured, eager)


@parameterized.expand(
    [("fp16", 2, 1), ("bf16", TWO_BY_TWO, 1), ("int8", TWO_BY_TWO, 1), ("int4", 2, 2), ("int1", 3, 1)]
)
def test_nothing_breaks_the_capture_and_the_gradients_are_those_of_an_eager_step(hook, size, passes):
    assert on_ranks(captured_step, fields_for(hook, comm_report=True), passes, size=size)[0] == ([], 0)


def test_a_planted_read_on_the_host_is_found():
    broken, _ = on_ranks(captured_step, fields_for("int4"), planted=True)[0]
    assert broken == ["a copy between host and device", "a query", "an event"]


def refusal(fields):
    with pytest.raises(RuntimeError) as refused:
        captured_step(fields)
    return str(refused.value)


@parameterized.expand([("auto", None), ("power_sgd", None), ("int4", "shard_gradients"), ("no", "shard_optimizer")])
def test_the_others_refuse_in_one_line(hook, sharding):
    for message in on_ranks(refusal, fields_for(hook) | ({sharding: True} if sharding else {})):
        assert "cannot be captured in a CUDA graph" in message and "\n" not in message
