import math

import pytest
import torch

from accelerate.comm_hooks.codecs.tiles import Tile, TileTable, split_evenly, split_into_tiles
from accelerate.comm_hooks.features.quantization.kernels import kernels_for, torch_ops

from ...properties import given, settings, st
from ...training import noise
from .traits import CODECS


every_codec = pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)
FASTEST = kernels_for(torch.device("cpu"))
KERNELS = {module.__name__.rpartition(".")[2]: module for module in (FASTEST, torch_ops)}
both_kernels = pytest.mark.parametrize("kernels", KERNELS.values(), ids=KERNELS)


def whole(matrix):
    return Tile(0, *matrix.shape, matrix.shape[1])


def table_for(codec, tiles):
    *starts, size = torch.tensor([0, *map(codec.encoded_bytes, tiles)]).cumsum(0).tolist()
    return TileTable(tiles, starts), size


def encode(codec, kernels, matrix, tiles=None, salts=(0,)):
    table, size = table_for(codec, tiles or [whole(matrix)])
    payloads = torch.full((len(salts), size), 0xAB, dtype=torch.uint8, device=matrix.device)
    for payload, salt in zip(payloads, salts):
        kernels.encode(codec.format, matrix.flatten(), table, payload, salt)
    return payloads


def decode(codec, kernels, payloads, like, tiles=None):
    out = torch.zeros_like(like)
    table, _ = table_for(codec, tiles or [whole(like)])
    kernels.decode(codec.format, payloads, table, out.view(-1), 1 / len(payloads))
    return out


def round_trip(codec, kernels, matrix, tiles=None, salts=(0,)):
    """The mean of an encoding for each salt."""
    return decode(codec, kernels, encode(codec, kernels, matrix, tiles, salts), matrix, tiles)


def scales_of(codec, payload, matrix):
    """Each value's scale, read as the manual describes the format."""
    unit, _, _, _, rows, columns, _ = payload.split(codec.format.sections(*matrix.shape))
    rows, columns = ((1 + c % 4 / 4).double() * 2.0 ** (c.double() // 4 - 48) * (c > 0) for c in (rows, columns))
    return unit.view(torch.float32).double() * torch.outer(rows, columns).clamp(max=1)


@st.composite
def matrices(draw, magnitudes=(1e-44, 1e-39, 1e-30, 1e-7, 1, 300, 1e24)):
    """From denormal to huge, with zeros, outliers, and uneven rows and columns."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    rows, columns = draw(st.sampled_from([(2, 3), (32, 32), (33, 47), (300, 8), (3, 700), (129, 1), (200, 256)]))
    drawn = torch.randn(rows, columns, generator=generator) ** draw(st.sampled_from([0, 1, 3, 7]))
    drawn *= torch.rand(rows, columns, generator=generator) < draw(st.sampled_from([1, 0.5, 0.02, 0]))
    for shape in ((rows, 1), (1, columns)):
        drawn *= draw(st.sampled_from([1, 1e-4])) ** torch.rand(shape, generator=generator)
        drawn *= torch.rand(shape, generator=generator) < draw(st.sampled_from([1, 0.7]))
    drawn.view(-1)[draw(st.integers(0, rows * columns - 1))] *= draw(st.sampled_from([1, 1e6]))
    return drawn * draw(st.sampled_from(magnitudes))


@every_codec
@both_kernels
@given(matrix=matrices())
def test_error_bound(codec, kernels, matrix):
    payloads = encode(codec, kernels, matrix)
    scales, block = scales_of(codec, payloads[0], matrix), codec.format.block

    def blocks(values):
        balanced = torch.where(scales > 0, values / scales, 0).flatten()
        return torch.nn.functional.pad(balanced, (0, -len(balanced) % block)).view(block, -1)

    # Denormal results are rounded once more.
    error = (decode(codec, kernels, payloads, matrix).double() - matrix).abs().sub(2**-140).clamp(min=0)
    order = 2 if codec.format.rotates else math.inf
    assert (blocks(error).norm(order, dim=0) <= codec.error_bound * blocks(matrix).norm(order, dim=0) + 2**-48).all()
    assert not error[scales == 0].any()


@every_codec
@both_kernels
@given(matrix=matrices())
def test_zeros_stay_zero(codec, kernels, matrix):
    decoded = round_trip(codec, kernels, matrix)
    assert not decoded[~matrix.any(1)].any() and not decoded[:, ~matrix.any(0)].any()
    assert codec.format.rotates or not decoded[matrix == 0].any()


@every_codec
@both_kernels
def test_each_row_and_column_has_the_typical_error_whatever_its_size(codec, kernels):
    scales = torch.outer(*(1e-5 ** noise(256, side).sigmoid() for side in range(2)))
    scales[3] *= 1000
    scales[:, 5] *= 1000
    balanced = noise((256, 256), 2)
    error = round_trip(codec, kernels, balanced * scales) / scales - balanced
    assert error.norm() / balanced.norm() == pytest.approx(codec.typical_error, rel=0.05)
    assert max((error.norm(dim=d) / balanced.norm(dim=d)).max() for d in (0, 1)) < 1.5 * codec.typical_error


def assert_unbiased(codec, kernels, matrix, draws):
    """The error of a mean of independent, unbiased draws falls with the root of their number."""
    payloads = encode(codec, kernels, matrix, salts=range(draws))
    scales = scales_of(codec, payloads[0], matrix).clamp(min=1e-300)
    singles = [(decode(codec, FASTEST, payload[None], matrix) - matrix) / scales for payload in payloads[:200]]
    variances = torch.stack(singles).square().mean(0)
    bias = (decode(codec, FASTEST, payloads, matrix) - matrix) / scales
    # The fewer values carry the error, the more its norm scatters.
    slack = 1.2 + 3 * variances.norm() / variances.sum().clamp(min=1e-300)
    assert bias.norm() <= slack * (variances.sum() / draws).sqrt() + 1e-4 * (matrix / scales).norm()


@every_codec
@settings(max_examples=15)
@given(matrix=matrices(magnitudes=(1e-20, 1, 1e20)))
def test_every_matrix_is_encoded_without_bias(codec, matrix):
    assert_unbiased(codec, FASTEST, matrix, 200)


HARD_TO_ROTATE = {
    "diagonal": torch.eye(32),
    "constant": torch.ones(32, 32),
    "two a row": torch.eye(32) + 0.3 * torch.eye(32).roll(1, 0),
    "heavy tails": noise((32, 32), 0) ** 3,
}


@every_codec
@pytest.mark.parametrize("name", HARD_TO_ROTATE)
def test_no_bias_shows_over_many_draws(codec, name):
    assert_unbiased(codec, FASTEST, HARD_TO_ROTATE[name], 4000)
    assert_unbiased(codec, torch_ops, HARD_TO_ROTATE[name], 200)


@every_codec
@both_kernels
@given(matrix=matrices(), dtype=st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float64]))
@pytest.mark.skipif(FASTEST is torch_ops, reason="needs numba")
def test_all_kernels_decode_and_sum_to_the_same_bits(codec, kernels, matrix, dtype):
    matrix = matrix.to(dtype)
    payloads = encode(codec, kernels, matrix, salts=range(3))
    fused, reference = (decode(codec, reader, payloads, matrix) for reader in (FASTEST, torch_ops))
    assert torch.equal(fused.view(torch.uint8), reference.view(torch.uint8))


@every_codec
@both_kernels
@given(matrix=matrices(magnitudes=(1e-7, 1)), power=st.integers(1, 24))
def test_a_power_of_two_passes_through(codec, kernels, matrix, power):
    # Scaling shifts a denormal's mantissa, and so the seed.
    matrix = matrix * (matrix.abs() > 1e-30)
    assert torch.equal(round_trip(codec, kernels, matrix * 2**power), round_trip(codec, kernels, matrix) * 2**power)


@every_codec
@both_kernels
@pytest.mark.parametrize("fault", [math.inf, -math.inf, math.nan])
def test_a_fault_stays_non_finite_and_in_its_tile(codec, kernels, fault):
    matrix = torch.ones(96, 32)
    matrix[40, 7], matrix[64:] = fault, 0
    decoded = round_trip(codec, kernels, matrix, split_evenly(whole(matrix), 3))
    assert decoded[:32].isfinite().all() and not decoded[40, 7].isfinite() and not decoded[64:].any()


@every_codec
@both_kernels
def test_a_tile_does_not_depend_on_its_neighbours(codec, kernels):
    matrix = noise((1100, 800), 0)
    tiles = list(split_into_tiles(whole(matrix)))
    alone = sum(round_trip(codec, kernels, matrix, [tile]) for tile in tiles)
    assert len(tiles) == 12 and torch.equal(round_trip(codec, kernels, matrix, tiles), alone)


@given(rows=st.integers(1, 1200), columns=st.integers(1, 1200), parts=st.integers(1, 9))
def test_tiles_cover_a_matrix_once_and_are_small(rows, columns, parts):
    counts = torch.zeros(rows * columns + 5)
    for part in split_evenly(Tile(5, rows, columns, columns), parts):
        for tile in split_into_tiles(part):
            tile.of(counts).add_(1)
            assert 0 < tile.size < 512 * 512
    assert not counts[:5].any() and (counts[5:] == 1).all()


@every_codec
def test_no_value_is_read_by_the_host(codec):
    """A meta tensor has no values, so reading one raises."""
    assert round_trip(codec, torch_ops, torch.empty(33, 47, device="meta"), salts=(0, 1)).is_meta
