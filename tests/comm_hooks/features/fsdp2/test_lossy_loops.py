"""Under FSDP2, compression leaves accumulation, small gradients, frozen tables and evaluation as they should be."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ...ranks import messages, on_ranks
from ...training import SHAPES, Dictated, flat, mean_gradient, noise, own_gradients, relative_error
from ..quantization.small_values import check_only_the_first_was_moved, uneven_and_even_gradients
from .sharding import fields_of, needs_hooks, prepared_by_hand, under_fsdp2, whole_gradients


pytestmark = needs_hooks


@under_fsdp2
def error_of_a_sum(hook, passes, magnitude):
    _, model = prepared_by_hand(Dictated([torch.zeros(shape) for shape in SHAPES]), fields_of(hook))
    for step in range(passes):
        model([gradient * magnitude for gradient in own_gradients(step)]).backward()
    return relative_error(flat(whole_gradients(model)) / magnitude, sum(map(mean_gradient, range(passes))))


def test_a_sum_of_synchronised_passes_is_as_accurate_as_one():
    one, many = (on_ranks(error_of_a_sum, "int4", passes, 1)[0] for passes in (1, 16))
    assert 0.05 < many < 1.2 * one


@pytest.mark.parametrize("magnitude", [1e-9, 1e7])
def test_fp16_keeps_the_range_of_float32(magnitude):
    assert 1e-5 < on_ranks(error_of_a_sum, "fp16", 1, magnitude)[0] < 1e-3


@under_fsdp2
def lose_small_values():
    _, model = prepared_by_hand(Dictated([torch.zeros(128, 128) for _ in range(2)]), fields_of("int4"))
    with messages() as said:
        for step in range(9):
            model.zero_grad()
            model(uneven_and_even_gradients(step)).backward()
    check_only_the_first_was_moved(said, *whole_gradients(model))


@under_fsdp2
def small_tenth_after_ten_steps(shape):
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    _, model = prepared_by_hand(Dictated([torch.zeros(130, 128)]), fields_of("int4"), mesh)
    is_small = noise((130, 128), 0) > 1.28
    for step in range(10):
        model.zero_grad()
        model([(1 + noise((130, 128), step, dist.get_rank()) / 4) * torch.where(is_small, 1e-4, 1)]).backward()
    return (whole_gradients(model)[0][is_small] / 1e-4 - 1).abs().max().item()


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=["uneven shards", "two lossy averages"])
def test_a_tenth_of_small_values_is_found_across_the_shards(shape):
    assert max(on_ranks(small_tenth_after_ten_steps, shape, size=math.prod(shape))) < 0.8


def test_a_tensor_that_loses_small_values_moves_to_16_bits():
    on_ranks(lose_small_values)


class Conv1D(nn.Module):
    """Named as transformers' linear layer is."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(noise((64, 64), 5))


class Seeing(nn.Module):
    """Notes which of its weights a forward pass finds changed."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trained, self.table = nn.Parameter(noise((64, 64), 1)), nn.Parameter(noise((64, 64), 2))
        self.mask = nn.Parameter(torch.full((64, 64), -math.inf).triu(1))
        self.layers = nn.ModuleList([nn.Linear(64, 64), nn.Embedding(64, 64), nn.Conv2d(16, 16, 3), Conv1D()])
        self.requires_grad_(False).trained.requires_grad_()
        self.exact = {name: weight.detach().clone() for name, weight in self.named_parameters()}

    def changed(self):
        whole = {name: getattr(weight, "full_tensor", weight.detach)() for name, weight in self.named_parameters()}
        return [name for name, weight in whole.items() if not torch.equal(weight, self.exact[name])]

    def forward(self):
        self.seen = self.changed()
        return self.trained.sum() * (1 + dist.get_rank())


@under_fsdp2
def seen_in_each_mode():
    _, model = prepared_by_hand(Seeing(), fields_of("no", weights="int8"))
    model().backward()
    seen = {"training": model.seen, "between steps": model.changed()}
    model.unshard()
    seen["unsharded"] = model.changed()
    model.reshard()
    # The root stays gathered after a forward pass that no backward follows.
    model()
    with torch.no_grad():
        model()
    seen["without gradients"], seen["after that"] = model.seen, model.changed()
    model.reshard()
    model.eval()()
    return {**seen, "evaluating": model.seen}


def test_only_training_sees_rounded_weights_and_of_frozen_ones_only_the_layers():
    seen = on_ranks(seen_in_each_mode)[0]
    assert seen.pop("training") == ["trained", *(f"layers.{index}.weight" for index in range(4))]
    assert len(seen) == 5 and not any(seen.values())
