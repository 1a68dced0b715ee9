"""What a sharded optimizer sends, on each layout and backend."""

import pytest
from parameterized import parameterized

from ...measuring import errors_beside_a_large_column, six_steps
from ...ranks import THREE_BY_TWO, TWO_BY_TWO, counts_bytes, on_ranks
from ...runtime.checks import (
    check_traffic,
    check_what_is_said,
    distance_between_paths,
    weights_as_if_on_a_device,
)
from ...training import (
    DISTINCT_HOOKS,
)
from .building import GRADIENTS, STATE, sharded


@parameterized.expand(
    [
        (THREE_BY_TWO, {GRADIENTS: True}, "Found 3 machines of 2 ranks, so ranks combine"),
        (TWO_BY_TWO, {STATE: True}, "Found 2 machines of 2 ranks, so ranks combine"),
        (2, sharded(GRADIENTS, within_node="int8"), "`within_node=int8` has no effect: it needs several machines"),
    ]
)
def test_what_was_found_is_said(layout, fields, words):
    check_what_is_said(layout, fields, words)


@counts_bytes
@pytest.mark.parametrize(
    "layout, fields, bits_within, bits_between",
    [
        (TWO_BY_TWO, sharded(GRADIENTS), 64, 32),
        (TWO_BY_TWO, sharded(GRADIENTS, within_node="int8"), 8.15 + 32, 32),
        (TWO_BY_TWO, sharded(GRADIENTS, within_node="flat"), 32, 64),
        (THREE_BY_TWO, sharded(GRADIENTS, "int4"), 64, 2 / 3 * (4.2 + 32)),
        # The hook's all-reduce, and then the weights.
        (TWO_BY_TWO, sharded(STATE, "fp16"), 32 + 16 + 32, 16 + 16),
    ],
)
def test_a_machine_sends_one_copy(layout, fields, bits_within, bits_between):
    check_traffic(layout, fields, bits_within, bits_between)


def stats_and_bytes(fields):
    return six_steps(fields)[1:]


@counts_bytes
@pytest.mark.parametrize(
    "field, hook, size, share_of_plain_ddps",
    [
        (GRADIENTS, "no", 2, 1),
        (GRADIENTS, "no", 4, 1),
        (GRADIENTS, "int8", 4, 0.63),
        (STATE, "no", 2, 1.5),
        (STATE, "int8", 2, 0.76),
    ],
)
def test_bytes_match_the_kernels_count(field, hook, size, share_of_plain_ddps):
    stats, written = on_ranks(stats_and_bytes, sharded(field, hook), size=size)[0]
    assert stats["bytes_sent"] == pytest.approx(written, rel=0.05)
    assert stats["bytes_sent"] / stats["bytes_plain_ddp"] == pytest.approx(share_of_plain_ddps, rel=0.03)


def test_the_worst_tensors_error_shows_in_sharded_gradients():
    lost, kept = (on_ranks(errors_beside_a_large_column, sharded(GRADIENTS, hook))[0] for hook in ("fp16", "int8"))
    assert lost["relative_error"] < 0.001 and lost["worst_tensor_error"] == pytest.approx(7 / 8, abs=0.05)
    assert 0.01 < kept["worst_tensor_error"] < 0.06


@parameterized.expand(
    [(GRADIENTS, hook, 3) for hook in DISTINCT_HOOKS]
    + [(GRADIENTS, "int1", 2), (GRADIENTS, "bf16", THREE_BY_TWO), (GRADIENTS, "int4", TWO_BY_TWO)]
    + [(STATE, "int4", 2), (STATE, "power_sgd", TWO_BY_TWO)]
)
def test_other_backends_paths_give_the_same_weights(field, hook, size):
    """The backend's reduce-scatter sums in the type that travels, and in an order of its own."""
    distances = on_ranks(distance_between_paths, sharded(field, hook), size=size)
    assert max(distances) <= (0 if hook.startswith("int") else 1e-5)


def test_two_levels_need_no_direct_sends():
    assert max(on_ranks(weights_as_if_on_a_device, sharded(GRADIENTS, "fp16"), size=THREE_BY_TWO)) < 1e-2
