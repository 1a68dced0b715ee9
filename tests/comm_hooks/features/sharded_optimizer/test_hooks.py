"""Sharding together with the hooks."""

import pytest
from parameterized import parameterized

from ...ranks import FUSED, TWO_BY_TWO, count_of, on_new_ranks, on_ranks
from ...training import (
    accumulation_error,
    fields_for,
    the_same_everywhere,
)
from ..auto.searching import check_ranks_settle_together
from ..quantization.traits import CODECS
from ..quantization.uneven import check_every_weight_learns, moved_without_a_gradient
from ..quantization.without_numba import train_without_numba_on
from .building import GRADIENTS, both_fields, sharded


@both_fields
def test_all_ranks_settle_on_autos_choice_together(field):
    check_ranks_settle_together({}, **{field: True})


# With whole gradients, the hook does what it does without sharding.
@parameterized.expand([("int8", 2), ("int1", 3), ("int4", TWO_BY_TWO)])
def test_every_weight_learns_from_quantized_shards(hook, size):
    check_every_weight_learns(hook, size, least_ratio=1.3, shard_gradients=True)


@parameterized.expand([("int8", 2), ("int2", 2), ("int1", 3), ("int4", TWO_BY_TWO)])
def test_what_is_zero_on_every_rank_stays_zero_in_quantized_shards(hook, size):
    assert on_ranks(moved_without_a_gradient, hook, size=size, shard_gradients=True) == [[]] * count_of(size)


def test_ranks_with_and_without_numba_stay_identical():
    pytest.importorskip(FUSED)
    outcomes = on_new_ranks(train_without_numba_on, 1, [sharded(GRADIENTS, hook) for hook in CODECS])
    assert [code for code, _ in outcomes] == [0, 0], outcomes
    the_same_everywhere([weights for _, (weights, _) in outcomes])


@both_fields
@pytest.mark.parametrize("hook, view", [("int4", False), ("int1", True), ("fp16", False)])
def test_a_sum_of_synchronised_passes_is_as_accurate_as_one_that_is_sent_once(hook, view, field):
    fields = fields_for(hook, gradient_as_bucket_view=view, **{field: True})
    once, each, halving = on_ranks(accumulation_error, fields)[0]
    assert 1e-5 < each < 1.3 * once and halving < 1.3 * once
