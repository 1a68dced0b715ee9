"""Under Adam and an INT hook, a weight with a small gradient learns as it does under plain DDP."""

import pytest
from parameterized import parameterized

from ...ranks import THREE_BY_TWO, TWO_BY_TWO, count_of, on_ranks
from .uneven import check_every_weight_learns, moved_without_a_gradient


# Gradients on two ranks are rounded once. On more they are rounded twice.
@parameterized.expand(
    [("int8", 2), ("int4", 2), ("int2", 2), ("int1", 2), ("int4", 3), ("int1", 3), ("int2", TWO_BY_TWO)]
)
@pytest.mark.slow
def test_every_weight_learns(hook, size):
    check_every_weight_learns(hook, size, least_ratio=2.5)


@parameterized.expand(
    [("int4", 2), ("int1", 2), ("int8", 3), ("int4", 4), ("int2", 3), ("int2", TWO_BY_TWO), ("int1", THREE_BY_TWO)]
)
def test_what_is_zero_on_every_rank_stays_zero(hook, size):
    assert on_ranks(moved_without_a_gradient, hook, size=size) == [[]] * count_of(size)
