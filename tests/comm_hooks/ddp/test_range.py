"""No hook narrows the range of the gradients' own type. A new row of the table inherits all of it."""

import torch
import torch.distributed as dist
from parameterized import parameterized
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from accelerate.comm_hooks.config.table import HOOKS

from ..ranks import TWO_BY_TWO, on_ranks
from ..training import (
    ALL_HOOKS,
    ERROR,
    SHAPES,
    Dictated,
    accelerator_for,
    bucket_hook_of,
    exchange,
    fields_for,
    noise,
    own_gradients,
    relative_error,
    the_same_everywhere,
)
from ..traits import traits_of


FLOAT32 = (torch.float32, [1e-9, 1e7, 1e7, 1e-25])
FLOAT64 = (torch.float64, [1e-200, 1e200, 1e200, 1e-60])


def errors(fields, dtype, magnitudes):
    """Each tensor has a magnitude of its own, within one bucket."""
    model = Dictated([torch.zeros(shape, dtype=dtype) for shape in SHAPES])
    model, ranks = accelerator_for({**fields, "bucket_cap_mb": 25}).prepare(model), range(dist.get_world_size())
    sent = exchange(model, [gradient.to(dtype) * size for gradient, size in zip(own_gradients(0), magnitudes)])
    exact = [sum(alike) / len(ranks) for alike in zip(*(own_gradients(0, rank) for rank in ranks))]
    return [relative_error(ours.double() / size, mean.double()) for ours, mean, size in zip(sent, exact, magnitudes)]


@parameterized.expand(
    [(hook, *FLOAT64, 2) for hook in ALL_HOOKS]
    + [("fp16", *FLOAT32, size) for size in (2, 3, TWO_BY_TWO)]
    + [("fp16", *FLOAT64, TWO_BY_TWO)]
)
def test_tiny_and_huge_gradients_arrive(hook, dtype, magnitudes, size):
    # A hook that compresses a bucket as a whole has one range for all of it.
    for each in [[one] * 4 for one in magnitudes[:2]] if traits_of(hook).bucket_error is None else [magnitudes]:
        found = the_same_everywhere(on_ranks(errors, fields_for(hook, lossless=True), dtype, each, size=size))
        assert 0 < max(found) < ERROR[hook] and (hook != "fp16" or min(found) > 1e-5)


@parameterized.expand([FLOAT32, FLOAT64])
def test_so_they_do_through_the_fp16_wrapper_of_a_users_hook(dtype, magnitudes):
    found = on_ranks(errors, {"comm_hook": allreduce_hook, "comm_wrapper": "fp16"}, dtype, magnitudes)[0]
    assert 1e-5 < min(found) < max(found) < ERROR["fp16"]


def error_when_one_rank_has_huge_gradients():
    model, size = accelerator_for(fields_for("fp16")).prepare(Dictated([torch.zeros(64, 64)])), dist.get_world_size()
    gradients = [noise((64, 64), rank) * (1e6 if rank == 1 else 1) for rank in range(size)]
    return relative_error(exchange(model, [gradients[dist.get_rank()]])[0], sum(gradients) / size)


@parameterized.expand([(2,), (3,), (TWO_BY_TWO,)])
def test_fp16_scales_for_the_rank_with_the_largest_gradient(size):
    assert 1e-5 < the_same_everywhere(on_ranks(error_when_one_rank_has_huge_gradients, size=size)) < ERROR["fp16"]


def near_the_end_of_float16(hook):
    model = accelerator_for(fields_for(hook, lossless=True)).prepare(Dictated([torch.zeros(64, 64).half()]))
    (average,) = exchange(model, [gradient := noise((64, 64), 0).sign() * 6e4])
    return relative_error(average.double(), gradient.double())


@parameterized.expand([(hook, size) for hook in ALL_HOOKS if HOOKS[hook].supports_reduce_scatter for size in (2, 3)])
def test_a_codecs_error_does_not_make_float16_overflow(hook, size):
    assert on_ranks(near_the_end_of_float16, hook, size=size)[0] < ERROR[hook]


def largest_while_gradients_are_under_way():
    """Rank 0 starts an all-reduce before the agreement, and the other ranks join that all-reduce only afterwards."""
    model, rank = accelerator_for(fields_for("fp16")).prepare(Dictated([torch.zeros(8)])), dist.get_rank()
    transport, gradients, largest = bucket_hook_of(model).averager.transport, torch.ones(64), torch.tensor([rank])
    work = transport.all_reduce(gradients) if rank == 0 else None
    transport.agree_on_largest(largest).wait()
    (work or transport.all_reduce(gradients)).wait()
    return largest.item(), gradients[0].item()


def test_the_ranks_agree_on_fp16s_scales_without_waiting_for_earlier_gradients():
    assert on_ranks(largest_while_gradients_are_under_way, deadline=30) == [(1, 2)] * 2
