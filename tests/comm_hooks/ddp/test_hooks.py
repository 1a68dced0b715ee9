"""The casts, the option `exclude`, and hooks that the user wrote."""

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.optim import _apply_optimizer_in_backward

from ..models import Tied
from ..ranks import messages, on_ranks
from ..training import (
    ALL_HOOKS,
    DISTINCT_HOOKS,
    accelerator_for,
    fields_for,
    loss_on_batch,
    mean_gradient,
    mlp,
    outputs,
    relative_error,
    the_same_everywhere,
)
from .checks import errors_with_an_exclusion


@parameterized.expand([(hook, size) for hook in ("fp16", "bf16") for size in (2, 3)])
def test_casts_equal_torchs_bit_for_bit(hook, size):
    torchs = getattr(default_hooks, f"{hook}_compress_hook")
    the_same_everywhere([on_ranks(outputs, fields_for(choice), size=size)[0] for choice in (hook, torchs)])


@parameterized.expand([(hook, 2) for hook in ALL_HOOKS] + [(hook, 3) for hook in DISTINCT_HOOKS])
def test_excluded_parameters_go_exact(hook, size):
    errors = on_ranks(errors_with_an_exclusion, hook, size=size)[0]
    assert errors[2] < 1e-6 and errors[0] > 1e-5


def tied_error(pattern):
    results = []
    with messages() as said:
        for fields in (fields_for("bf16", options={"exclude": pattern}), {}):
            model = accelerator_for(fields).prepare(Tied())
            loss_on_batch(model, 0).backward()
            results.append(model.module.embedding.weight.grad)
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


def with_an_optimizer_in_backward(hook):
    module = mlp()
    _apply_optimizer_in_backward(torch.optim.SGD, module.parameters(), {"lr": 0.1})
    if hook == "no":
        assert accelerator_for(hook).prepare(module).module is module
        return
    with pytest.raises(ValueError, match="`_apply_optimizer_in_backward` takes the one communication hook"):
        accelerator_for(hook).prepare(module)


@pytest.mark.parametrize("hook", ["no", "bf16", default_hooks.allreduce_hook])
def test_an_optimizer_in_backward_is_refused_at_prepare_if_there_is_a_hook(hook):
    on_ranks(with_an_optimizer_in_backward, hook)
