"""
The paths that other backends take: the calling thread, DDP's own group, and the backend's all-to-all and all-gather.
The collectives are real, and gloo's. Only the hooks' question whether this is gloo gets another answer.
"""

import pytest
from parameterized import parameterized

from ..ranks import THREE_BY_TWO, TWO_BY_TWO, count_of, on_ranks
from ..training import ALL_HOOKS, DISTINCT_HOOKS, bucket_hook_of, fields_for, loss_on_batch, prepared_mlp
from .checks import as_if_not_gloo, distance_between_paths, weights_as_if_on_a_device


@parameterized.expand(
    [(hook, 2) for hook in ALL_HOOKS] + [(hook, size) for hook in DISTINCT_HOOKS for size in (3, TWO_BY_TWO)]
)
def test_both_paths_give_the_same_weights(hook, size):
    assert on_ranks(distance_between_paths, fields_for(hook), size=size) == [0] * count_of(size)


def test_two_levels_need_no_direct_sends():
    assert all(on_ranks(weights_as_if_on_a_device, fields_for("fp16"), size=THREE_BY_TWO))


def buckets_after_a_failure():
    with as_if_not_gloo():
        model = prepared_mlp(fields_for("fp16"))[1]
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
