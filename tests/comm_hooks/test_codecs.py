import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from parameterized import parameterized

from accelerate.comm_hooks.codecs.low_rank import next_start, orthonormalize, orthonormalize_each
from accelerate.comm_hooks.codecs.rotated import Int2Codec
from accelerate.comm_hooks.codecs.uniform import Int4Codec, Int8Codec


NAMES = ["int8", "int4", "int2"]


def make(name, step=0, device="cpu"):
    return (
        Int2Codec(0, step, 2, torch.device(device))
        if name == "int2"
        else {"int8": Int8Codec, "int4": Int4Codec}[name]()
    )


def round_trip(codec, values):
    planes, decoded = codec.empty(len(values), values.device), torch.empty_like(values)
    codec.encode(values, planes, torch.empty_like(values), sender=1)
    codec.decode([plane[None] for plane in planes], decoded[None], range(1, 2))
    return decoded


@st.composite
def values(draw):
    """768 values, from denormal to huge, with zeros and outliers."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    drawn = torch.randn(768, generator=generator) ** draw(st.sampled_from([0, 1, 3, 7]))
    drawn *= torch.rand(768, generator=generator) < draw(st.sampled_from([0, 0.02, 0.5, 1]))
    drawn[draw(st.integers(0, 767))] *= draw(st.sampled_from([1, 1e6]))
    return drawn * draw(st.sampled_from([1e-44, 1e-39, 1e-30, 1e-7, 1, 300, 1e24]))


@pytest.mark.parametrize("name", ["int8", "int4"])
@given(drawn=values())
def test_uniform_error_bound(name, drawn):
    codec = make(name)
    blocks = drawn.view(-1, codec.block)
    bound = blocks.abs().amax(1, keepdim=True).double() * (1 + 2**-7) / (2 * codec.levels) + 2**-126
    assert ((round_trip(codec, blocks).double() - blocks).abs() <= bound).all()


@given(drawn=values(), step=st.integers(0, 10**6))
def test_int2_error_bound(drawn, step):
    blocks = drawn.view(-1, 64)
    error = round_trip(make("int2", step), blocks).double() - blocks
    assert (error.norm(dim=1) <= blocks.double().norm(dim=1) + 2**-113).all()


def test_int2_is_unbiased():
    generator = torch.Generator().manual_seed(0)
    spike, pair = torch.eye(64)[5], torch.eye(64)[:2].sum(0) + 0.3 * torch.eye(64)[9]
    blocks = torch.stack([spike, pair, torch.ones(64), torch.randn(64, generator=generator) ** 3])
    steps = 1500
    errors = torch.stack([round_trip(make("int2", step), blocks) - blocks for step in range(steps)])
    typical = errors.norm(dim=2).mean(0) / blocks.norm(dim=1)
    assert ((0.3 < typical) & (typical < 0.42)).all()
    assert (errors.mean(0).norm(dim=1) / blocks.norm(dim=1) < 1.5 * typical / math.sqrt(steps)).all()


@parameterized.expand([(name, fault) for name in NAMES for fault in (math.inf, -math.inf, math.nan)])
def test_a_fault_stays_non_finite_and_in_its_block(name, fault):
    codec = make(name)
    blocks = torch.ones(3, codec.block)
    blocks[1, 7], blocks[2] = fault, 0
    decoded = round_trip(codec, blocks)
    assert decoded[0].isfinite().all() and not decoded[1, 7].isfinite() and not decoded[2].any()


@pytest.mark.parametrize("name", NAMES)
@given(drawn=values())
def test_a_block_does_not_depend_on_its_neighbours(name, drawn):
    codec = make(name)
    blocks = drawn.view(-1, codec.block)
    assert torch.equal(round_trip(codec, blocks), torch.cat([round_trip(codec, row[None]) for row in blocks]))


@parameterized.expand(NAMES)
def test_a_long_chunk_gives_the_bits_of_short_ones(name):
    codec = make(name)
    blocks = torch.randn(2048, codec.block, generator=torch.Generator().manual_seed(0))
    assert torch.equal(round_trip(codec, blocks), torch.cat([round_trip(codec, part) for part in blocks.split(100)]))


@parameterized.expand(NAMES)
def test_no_value_is_read_by_the_host(name):
    """A meta tensor has no values, so reading one raises."""
    codec = make(name, device="meta")
    assert round_trip(codec, torch.empty(5, codec.block, device="meta")).is_meta


def test_int2_follows_a_model_onto_a_second_device():
    assert round_trip(make("int2"), torch.empty(5, 64, device="meta")).is_meta


def test_low_rank_algebra_reads_no_value():
    factor = torch.empty(2, 9, device="meta")
    assert next_start(orthonormalize(factor, 1e-8), factor).shape == (2, 9)


@parameterized.expand([False, True])
def test_zero_and_dependent_factors_become_orthonormal(batch):
    factors = [torch.zeros(2, 9), torch.ones(3, 7), torch.arange(18.0).view(2, 9)]
    for factor, rows in zip(factors, orthonormalize_each(factors, 0, batch)):
        torch.testing.assert_close(rows @ rows.T, torch.eye(len(rows)))
        torch.testing.assert_close(factor @ rows.T @ rows, factor, atol=1e-4, rtol=0)
