"""Describes FSDP2's flat tensors. Each is `[ranks, pitch]`, with a rank's padded shards side by side in its row."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ...collectives.segment import Segment
from .fsdp_internals import ShardedParameter


_LAYERS = ("Linear", "Embedding", "EmbeddingBag", "_ConvNd", "Conv1D")


class TensorInfo(NamedTuple):
    """A parameter's `Segment.key`, and whether `exclude` names it."""

    key: int
    exact: bool


TensorInfos = Mapping[ShardedParameter, TensorInfo]


def _segment(offset: int, shard_shape: Sequence[int], info: TensorInfo, ranks: int, pitch: int) -> Segment:
    if ranks == 1:
        return Segment(offset, tuple(shard_shape), info.key, info.exact)
    bounds = tuple(rank * math.prod(shard_shape) for rank in range(ranks + 1))
    return Segment(offset, (ranks * shard_shape[0], *shard_shape[1:]), info.key, info.exact, bounds, pitch)


def _offsets(sizes: Sequence[int], ranks: int, length: int) -> tuple[list[int], int]:
    """Where each shard starts in a row, and the pitch."""
    *offsets, pitch = accumulate(sizes, initial=0)
    if ranks * pitch != length:
        raise RuntimeError(f"Hooks do not know how the FSDP2 of torch {torch.__version__} packs tensors. Set no hook.")
    return offsets, pitch


def gradient_segments(
    parameters: Sequence[ShardedParameter], infos: TensorInfos, ranks: int, length: int
) -> tuple[Segment, ...]:
    """The segments of a reduction's input of `length` values, which has the shards of `ranks` ranks."""
    offsets, pitch = _offsets([math.prod(parameter.shard_shape) for parameter in parameters], ranks, length)
    return tuple(
        _segment(offset, parameter.shard_shape, infos[parameter], ranks, pitch)
        for parameter, offset in zip(parameters, offsets)
    )


def _holds_numbers(parameter: ShardedParameter) -> bool:
    """Whether it is floats of 16 bits or more. bitsandbytes packs 4-bit weights in a column of any type."""
    dtype, shape = parameter.gathered_dtype, parameter.shape
    return dtype.is_floating_point and dtype.itemsize > 1 and (len(shape) == 1 or max(shape) < math.prod(shape))


def _is_layer_weight(parameter: ShardedParameter) -> bool:
    """Whether it is the weight of a linear, embedding or convolution layer. transformers' `Conv1D` is linear."""
    return any(
        name == "weight" and any(kind.__name__ in _LAYERS for kind in type(module).__mro__)
        for module, name in parameter.places
    )


def weight_segments(
    parameters: Sequence[ShardedParameter], infos: TensorInfos, ranks: int, flat: Tensor
) -> dict[torch.dtype, tuple[Segment, ...]]:
    """
    The segments of an all-gather's output, by the type to view it as. FSDP2 gathers parameters of several types as
    bytes, and does not align them. One that cannot be viewed in its own type, or must not be rounded, stays bytes.
    """
    sizes = [math.prod(parameter.shard_shape) * parameter.gathered_dtype.itemsize for parameter in parameters]
    offsets, pitch = _offsets(sizes, ranks, flat.nbytes)
    by_type: dict[torch.dtype, list[Segment]] = {}
    for parameter, offset, size in zip(parameters, offsets, sizes):
        dtype, shape, (key, exact) = parameter.gathered_dtype, parameter.shard_shape, infos[parameter]
        if offset % dtype.itemsize or pitch % dtype.itemsize or not _holds_numbers(parameter):
            dtype, shape = torch.uint8, (size,)
        # Training would fit itself to the rounding of a frozen mask or table, which a saved model lacks.
        is_table = not (parameter.requires_grad or _is_layer_weight(parameter))
        info = TensorInfo(key, exact or is_table or len(shape) == 1)
        segment = _segment(offset // dtype.itemsize, shape, info, ranks, pitch // dtype.itemsize)
        by_type.setdefault(dtype, []).append(segment)
    return {dtype: tuple(segments) for dtype, segments in by_type.items()}
