"""The engine's five invariants, over shapes, types, strides and bucket layouts."""

import math

import pytest
import torch

from ..properties import ANY_TYPE, BUCKETS, given, quick, st
from ..ranks import (
    THREE_BY_TWO,
    TWO_BY_TWO,
    on_ranks,
)
from ..training import (
    ALL_HOOKS,
    DISTINCT_HOOKS,
    ERROR,
    flat,
    relative_error,
    the_same_everywhere,
)
from ..traits import traits_of
from .checks import exchange_steps


def sizes_for(hook):
    """Starting a hook costs more with each rank, so the largest layout is left to those with code of their own."""
    return st.sampled_from([2, 3, TWO_BY_TWO] if traits_of(hook).is_variant else [2, 3, TWO_BY_TWO, THREE_BY_TWO])


@pytest.mark.parametrize("hook", ALL_HOOKS)
@quick
@given(data=st.data(), buckets=st.lists(BUCKETS, min_size=2, max_size=2, unique=True))
def test_ranks_agree_nothing_is_lost_no_generator_moves_and_buckets_do_not_matter(hook, data, buckets):
    parameters, size = data.draw(ANY_TYPE), data.draw(sizes_for(hook))
    first, second = (
        the_same_everywhere(on_ranks(exchange_steps, hook, parameters, each, size=size)) for each in buckets
    )
    rounding = 0.01 * any(dtype.itemsize == 2 for _, dtype, _ in parameters)
    assert relative_error(first["outputs"].sum(0), first["exact"]) > 1e-5
    assert relative_error(first["outputs"].sum(0) + first["residual"], first["exact"]) < ERROR[hook] + rounding
    if (bound := traits_of(hook).bucket_error) is not None:
        # In a 16-bit type, a result that moves at all moves by more than the bound.
        judged = flat(torch.full(shape, not bound or dtype.itemsize > 2) for shape, dtype, _ in parameters).bool()
        assert relative_error(first["outputs"][:, judged], second["outputs"][:, judged]) <= bound


@pytest.mark.parametrize("hook", DISTINCT_HOOKS)
@quick
@given(
    parameters=ANY_TYPE,
    bucket=BUCKETS,
    fault=st.tuples(st.sampled_from([0, -1]), st.sampled_from([math.inf, -math.inf, math.nan])),
)
def test_a_fault_reaches_every_rank_and_leaves_no_trace(hook, parameters, bucket, fault):
    the_same_everywhere(
        [
            on_ranks(exchange_steps, hook, parameters, bucket, fault)[0],
            on_ranks(exchange_steps, hook, parameters, bucket)[0],
        ]
    )
