"""Compares the kernels that a device uses with the reference: torch operations on the CPU."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from unittest.mock import patch

import torch
from torch import Tensor

from accelerate.comm_hooks.codecs.base import Codec
from accelerate.comm_hooks.collectives.message import Message, Shard
from accelerate.comm_hooks.collectives.plan import Region, for_averages, partition
from accelerate.comm_hooks.collectives.scaler import Scaler
from accelerate.comm_hooks.collectives.segment import Segment
from accelerate.comm_hooks.config.table import HOOKS
from accelerate.comm_hooks.features.quantization import codecs, fused
from accelerate.comm_hooks.features.quantization.kernels import describe_kernels, torch_ops, triton_for


# A strided pair of tiles, narrow ones, an odd size, a vector and an exact one. The last overflows on one sender.
_SHAPES = [(40, 330), (300, 8), (3, 700), (33, 47), (4099,), (7,), (32, 32)]
# Only a GPU has the time for whole tiles, and the largest.
_LARGE_SHAPES = [(1023, 767), (2, 70001)]


@contextmanager
def torch_path() -> Iterator[None]:
    with (
        patch.object(fused, "triton_for", return_value=False),
        patch.object(codecs, "kernels_for", return_value=torch_ops),
    ):
        yield


def payloads_for(message: Message, senders: int, device: torch.device) -> Tensor:
    return torch.zeros(senders, message.bytes, dtype=torch.uint8, device=device)


def _gradients(shapes: list, dtype: torch.dtype, sender: int) -> Tensor:
    """Uneven rows and columns, with a row and a column of zeros."""
    generator, parts = torch.Generator().manual_seed(sender), []
    for shape in shapes:
        values = torch.randn(shape, generator=generator)
        if len(shape) == 2:
            values *= torch.logspace(0, -2, shape[0])[:, None] * torch.logspace(-1, 1, shape[1])
            values[-1, :] = values[:, 1] = 0
        parts.append(values.flatten())
    # The codec's error carries some of these past the range of float16.
    parts[3] = parts[3].sign() * 65000
    parts[-1][5] = math.inf if sender == 1 else 1
    return torch.cat(parts).to(dtype)


def _tiles(codec: Codec, shapes: list, dtype: torch.dtype, offset: int) -> Shard:
    regions = []
    for key, shape in enumerate(shapes):
        regions.append(Region(Segment(offset, shape, key), 0, math.prod(shape)))
        offset += math.prod(shape)
    return [entry for shard in partition(regions, codec, dtype, 2) for entry in shard]


def _require_same_bits(actual: Tensor, expected: Tensor, what: str) -> None:
    bits = [each.cpu().float().nan_to_num(7, math.inf, -math.inf).view(torch.int32) for each in (actual, expected)]
    assert torch.equal(*bits), f"{what}: {(bits[0] != bits[1]).sum()} of {len(expected)} values differ"


def _require_as_good(actual: Tensor, expected: Tensor, exact: Tensor, tiles: Shard, what: str) -> float:
    """Encoders may round a scale differently, so each tile must only be as close to `exact` as the reference's is."""
    for _, tile in tiles:
        ours, theirs, true = (tile.of(values).double() for values in (actual, expected, exact))
        if true.isfinite().all():
            assert (ours - true).norm() <= 1.25 * (theirs - true).norm(), f"{what}: {tile} is too far off"
            assert not ours[:, (true == 0).all(0)].any() and not ours[(true == 0).all(1)].any(), f"{what}: lost a zero"
        else:
            assert torch.equal(ours.isfinite(), theirs.isfinite()), f"{what}: {tile} hides an overflow"
    return ((actual == expected) | actual.isnan()).float().mean().item()


def _require_one_launch_alike(message: Message, flat: Tensor, expected: Tensor, what: str) -> None:
    """A message of many tiles is encoded in one launch, and must get the bytes that one of few gets in three."""
    if triton_for(flat.device) and isinstance(message.tables, fused.FusedTables):
        with patch.object(message.tables.table, "encodings", [(7, 1)]):
            message.tables.encode(flat, (payloads := torch.zeros_like(expected))[0], 3)
        assert torch.equal(payloads, expected), f"one launch encodes {what} otherwise"


def _compare_codec(codec: Codec, dtype: torch.dtype, device: torch.device, offset: int) -> float:
    """Returns the share of values that the kernel's encoding gives just as the reference's does."""
    shapes, what = _LARGE_SHAPES * (device.type != "cpu") + _SHAPES, f"{codec}, {dtype}, offset {offset}"
    tiles, far = _tiles(codec, shapes, dtype, 0), _tiles(codec, shapes, dtype, offset)
    reference, out = Message([tiles]), Message([far])
    reference_back, back = (Message(for_averages([each], codec), is_one_shard=True) for each in (tiles, far))
    gradients = [_gradients(shapes, dtype, sender) for sender in range(3)]
    # Untouched memory costs a CPU nothing.
    flat = torch.empty(offset + len(gradients[0]), dtype=dtype, device=device)

    def decoded(message: Message, payloads: Tensor) -> Tensor:
        with torch_path():
            message.tables.decode(payloads.cpu(), values := torch.empty_like(gradients[0]))
        return values

    def round_trip(message: Message, values: Tensor, sender: int) -> Tensor:
        with torch_path():
            message.tables.encode(values, (payloads := payloads_for(message, 1, values.device))[0], sender)
        return decoded(message, payloads)

    payloads, shares = payloads_for(out, len(gradients), device), []
    for sender, gradient in enumerate(gradients):
        flat[offset:] = gradient
        out.tables.encode(flat, payloads[sender], sender)
        ours, theirs = decoded(reference, payloads[sender, None]), round_trip(reference, gradient, sender)
        shares.append(_require_as_good(ours, theirs, gradient, tiles, f"encoding {what}"))
    average, result = decoded(reference, payloads), payloads_for(back, 1, device)
    out.tables.decode(payloads, flat)
    _require_same_bits(flat[offset:], average, f"summing {what}")
    back.tables.encode(flat, result[0], 3)
    _require_one_launch_alike(back, flat, result, what)
    ours, theirs = decoded(reference_back, result), round_trip(reference_back, average, 3)
    shares.append(_require_as_good(ours, theirs, average, tiles, f"encoding the sum of {what}"))
    back.tables.decode(result, flat)
    _require_same_bits(flat[offset:], ours, f"decoding {what}")
    return min(shares)


def _compare_scaling(device: torch.device) -> None:
    """The kernels that scale `fp16` must give the reference's bits: packed, in place, and on FSDP2's layout."""
    sizes = [40_000, 7, 1, 300, 300, 50] + [2**24 + 3] * (device.type != "cpu")
    magnitudes = [1e-9, 1e7, 3e38, 0, 1e-42, 1, 1]
    generator, offsets = torch.Generator().manual_seed(0), accumulate((size + 5 for size in sizes), initial=3)
    packed = [Segment(offset, (size,)) for offset, size in zip(offsets, sizes)]
    values = torch.rand(2 * packed[-1].indices.stop, generator=generator) * 2 - 1
    for segment, magnitude in zip(packed, magnitudes):
        values[segment.indices] *= magnitude
    apart = [
        Segment(each.offset, (2 * each.size,), bounds=(0, each.size, 2 * each.size), pitch=len(values) // 2)
        for each in packed
    ]
    for segments, is_packed in ((packed, True), (packed, False), (apart, False)):
        results = []
        for scaler, flat in (
            (fused.FusedScaler(segments), values.clone().to(device)),
            (Scaler(segments), values.clone()),
        ):
            message = flat.new_empty(sum(sizes), dtype=torch.float16) if is_packed else None
            largest = scaler.find_peaks(flat)
            # A value that is not finite must arrive as it is.
            flat[packed[5].offset] = math.inf
            scaler.scale(flat, largest, message, divisor=3)
            scaled = (flat if message is None else message).clone()
            scaler.unscale(flat, largest, message)
            results.append((largest, scaled, flat))
        for ours, theirs, what in zip(*results, ("finding peaks", "scaling", "unscaling")):
            _require_same_bits(ours, theirs, f"{what}, packed: {is_packed}, pitch: {segments[0].pitch}")


def compare(device_type: str, hooks: list[str]) -> dict:
    device, found = torch.device(device_type), {}
    expects_triton = device.type == "cuda" or triton_for(device)
    types = [torch.float32, torch.bfloat16, torch.float16]
    for number, hook in enumerate(hooks):
        # The interpreter is slow, so there each codec gets one type.
        for dtype in types if device.type == "cuda" else [types[number % 3]]:
            # That takes 4 GiB, and the codecs share the GPU.
            offset = 2**31 + 5 if (hook, dtype) == ("int4", torch.bfloat16) else 0
            found[f"{hook}, {dtype}"] = _compare_codec(HOOKS[hook].implementation()(), dtype, device, offset)
    _compare_scaling(device)
    assert triton_for(device) == expects_triton, "Triton's kernels did not run"
    return {"kernels": describe_kernels(device), "share_encoded_as_the_reference_does": found}
