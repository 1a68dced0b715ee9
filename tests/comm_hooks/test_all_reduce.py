"""`all_reduce` on tensors that belong to no model. A new codec's row inherits all of it."""

import math
import weakref

import pytest
import torch
import torch.distributed as dist

from accelerate.comm_hooks import all_reduce
from accelerate.comm_hooks.config.table import HOOKS

from .ranks import TWO_BY_TWO, bytes_written, counts_bytes, on_ranks
from .training import flat, noise, relative_error, the_same_everywhere


STATELESS = [name for name, hook in HOOKS.items() if hook.supports_reduce_scatter and not hook.state]


def tensors_of(rank):
    """A matrix, a transposed one, a leaf, a scalar, an empty tensor, and one of another type."""
    first, second, *others = (noise(shape, rank, i) for i, shape in enumerate([(90, 70), (50, 60), (9,), (), (0, 3)]))
    return [first, second.T, others[0].requires_grad_(), *others[1:], noise((40, 40), rank).double()]


def averaged(hook):
    tensors, ranks = tensors_of(dist.get_rank()), range(dist.get_world_size())
    all_reduce(iter(tensors), hook)
    exact = [sum(alike) / len(ranks) for alike in zip(*map(tensors_of, ranks))]
    assert [tensor.stride() for tensor in tensors] == [tensor.stride() for tensor in tensors_of(0)]
    return flat(tensors), [relative_error(flat(tensors[i : i + 1]), flat(exact[i : i + 1])) for i in (0, 1, 5, 2)]


@pytest.mark.parametrize("size", [2, 3, TWO_BY_TWO])
@pytest.mark.parametrize("hook", STATELESS)
def test_all_ranks_get_the_same_mean_within_the_hooks_error(hook, size):
    _, errors = the_same_everywhere(on_ranks(averaged, hook, size=size))
    bound = HOOKS[hook].implementation().average_error_bound
    assert max(errors) < bound and (hook == "no" or min(errors[:3]) > bound / 20)


def backward_after_averaging_a_saved_tensor(hook):
    tensor = noise((64, 64), dist.get_rank())
    loss = (torch.ones(64, 64, requires_grad=True) * tensor).sum()
    all_reduce([tensor], hook)
    with pytest.raises(RuntimeError) as caught:
        loss.backward()
    return str(caught.value)


@pytest.mark.parametrize("hook", STATELESS)
def test_autograd_knows_that_the_tensor_has_changed(hook):
    assert "modified by an inplace operation" in on_ranks(backward_after_averaging_a_saved_tensor, hook)[0]


def written(hook):
    tensor, before = noise((512, 512), dist.get_rank()), bytes_written()
    all_reduce([tensor], hook)
    share = (bytes_written() - before) / tensor.nbytes
    tensor[0, 0] = math.inf if dist.get_rank() else 0
    all_reduce([tensor], hook)
    assert not tensor.isfinite().all()
    return share


@counts_bytes
@pytest.mark.parametrize("hook", STATELESS)
def test_it_sends_fewer_bytes_and_hides_no_overflow(hook):
    share = on_ranks(written, hook)[0]
    assert 1 <= share < 1.05 if hook == "no" else share < 0.52


def errors_at_the_end_of_the_range(hook):
    errors = []
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        largest, signs = (
            torch.finfo(dtype).max,
            [noise(shape, 0).sign().double() for shape in [(64, 64), (2000,), (5,)]],
        )
        all_reduce(tensors := [(each * largest).to(dtype) for each in signs], hook)
        errors.append(relative_error(flat(tensors) / largest, flat(signs)))
    return errors


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("hook", STATELESS)
def test_the_largest_finite_values_have_a_finite_mean(hook, size):
    errors = the_same_everywhere(on_ranks(errors_at_the_end_of_the_range, hook, size=size))
    assert all(error < max(HOOKS[hook].implementation().average_error_bound, 0.01) for error in errors), errors


def results_of_one_tensor(hook):
    """A lone contiguous tensor is averaged in place. A second, empty tensor sends the same values by way of a copy."""
    results = []
    for magnitude in (1.0, 2.0, torch.finfo(torch.float16).max):
        # Only one rank's values may be too large to average in place.
        values = (noise((64, 64), dist.get_rank()).sign() * (magnitude if dist.get_rank() else 1)).half()
        all_reduce([alone := values.clone()], hook)
        all_reduce([copied := values.clone(), values[:0]], hook)
        assert torch.equal(alone, copied) and not torch.equal(alone, values) and alone.isfinite().all()
        results.append(alone)
    return results


@pytest.mark.parametrize("hook", STATELESS)
def test_one_tensor_gets_the_same_mean_in_place_and_from_a_kept_plan(hook):
    first, second, _ = the_same_everywhere(on_ranks(results_of_one_tensor, hook))
    assert not torch.equal(first, second)


def in_a_subgroup():
    group, tensor = dist.new_group([0, 2]), torch.full((3,), float(dist.get_rank() ** 2))
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match="no member"):
            all_reduce([tensor], "fp16", group)
    else:
        all_reduce([tensor], "fp16", group)
        all_reduce([], "fp16", group)
    return tensor[0].item()


def test_only_the_groups_members_take_part():
    assert on_ranks(in_a_subgroup, size=3) == [2, 1, 2]


def is_freed_after_use():
    group = dist.new_group([0, 1])
    for _ in range(2):
        all_reduce([torch.ones(3)], "fp16", group)
    reference = weakref.ref(group)
    dist.destroy_process_group(group)
    del group
    return reference() is None


def test_a_kept_plan_keeps_no_process_group_alive():
    assert on_ranks(is_freed_after_use) == [True, True]


def refusal(tensors, hook):
    own = [torch.ones(2, 3)]
    with pytest.raises(ValueError) as caught:
        all_reduce(*((tensors or own, hook) if dist.get_rank() else (own, "fp16")))
    assert (own[0] == 1).all()
    return str(caught.value)


@pytest.mark.parametrize(
    "tensors, hook, words",
    [
        (None, "bf16", "different arguments"),
        ([torch.ones(3, 2)], "fp16", "different arguments"),
        ([torch.ones(2, 3, dtype=torch.int64)], "fp16", "item 0 is torch.strided of torch.int64"),
        ([torch.ones(2, 3), None], "fp16", "item 1 is NoneType"),
        (None, "power_sgd", "keeps no state"),
        (None, math.sqrt, "built-in hook"),
        (None, "fp61", "Did you mean `fp16`"),
    ],
)
def test_one_ranks_mistake_raises_on_all(tensors, hook, words):
    assert all(words in error for error in on_ranks(refusal, tensors, hook))


def refusal_of_float8():
    return refusal([torch.ones(2, 3).to(torch.float8_e4m3fn)], "fp16")


def test_so_does_float8():
    assert all("needs 16 bits or more" in error for error in on_ranks(refusal_of_float8))
