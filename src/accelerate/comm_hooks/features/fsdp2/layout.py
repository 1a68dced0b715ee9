"""
Describes where each parameter lies in the flat tensors that FSDP2 passes to its collectives.

Such a tensor is a matrix of shape `[ranks, pitch]`. Row `r` holds rank `r`'s padded shard of every parameter, end to
end, and "pitch" is the length of a row. A `Segment` describes one parameter's place in all the rows, which lets a
codec treat each parameter separately.
"""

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
    """
    Says how one parameter of an FSDP2 model is treated when its gradient or its weights are compressed.

    Args:
        key: A number that identifies the parameter on all ranks, and seeds its stochastic rounding.
        exact: Whether the parameter is sent uncompressed, as when the option `exclude` names it.
    """

    key: int
    exact: bool


TensorInfos = Mapping[ShardedParameter, TensorInfo]


def _segment(offset: int, shard_shape: Sequence[int], info: TensorInfo, ranks: int, pitch: int) -> Segment:
    """
    Returns a `Segment` (a description of where one parameter lies in a flat tensor) for one of FSDP2's buffers. The
    buffer has `ranks` rows of `pitch` values, one row for each rank's shards. The parameter's shard has the shape
    `shard_shape`, and starts at `offset` in each row. `info` gives the parameter's identifying number, and whether it
    is sent uncompressed.
    """
    if ranks == 1:
        return Segment(offset, tuple(shard_shape), info.key, info.exact)
    bounds = tuple(rank * math.prod(shard_shape) for rank in range(ranks + 1))
    return Segment(offset, (ranks * shard_shape[0], *shard_shape[1:]), info.key, info.exact, bounds, pitch)


def _offsets(sizes: Sequence[int], ranks: int, length: int) -> tuple[list[int], int]:
    """
    Returns where each parameter's shard starts in one rank's part of an FSDP2 buffer, and the length of that part. The
    part holds shards of the given `sizes`, end to end.

    Raises if `ranks` such parts do not add up to the buffer's `length`, which means that FSDP2 has changed its layout.
    """
    *offsets, pitch = accumulate(sizes, initial=0)
    if ranks * pitch != length:
        raise RuntimeError(f"Hooks do not know how the FSDP2 of torch {torch.__version__} packs tensors. Set no hook.")
    return offsets, pitch


def gradient_segments(
    parameters: Sequence[ShardedParameter], infos: TensorInfos, ranks: int, length: int
) -> tuple[Segment, ...]:
    """
    Returns a `Segment` (an offset, a shape and shard bounds) for each parameter, which locates its gradient in the
    flat input, of `length` values, of FSDP2's reduce-scatter or all-reduce.

    Args:
        infos: For each parameter, its identifying number, and whether it is sent uncompressed.
        ranks: How many ranks' shards the input holds: the group's size for a reduce-scatter, and 1 for HSDP's
            all-reduce.
    """
    offsets, pitch = _offsets([math.prod(parameter.shard_shape) for parameter in parameters], ranks, length)
    return tuple(
        _segment(offset, parameter.shard_shape, infos[parameter], ranks, pitch)
        for parameter, offset in zip(parameters, offsets)
    )


def _holds_roundable_floats(parameter: ShardedParameter) -> bool:
    """
    Returns whether FSDP2 all-gathers the parameter as real floating-point values of 16 bits or more, which can be
    quantized.

    bitsandbytes packs 4-bit weights into a single column that may have a float dtype. So a tensor of several
    dimensions whose values all lie along one of them does not count.
    """
    dtype, shape = parameter.gathered_dtype, parameter.shape
    return dtype.is_floating_point and dtype.itemsize > 1 and (len(shape) == 1 or max(shape) < math.prod(shape))


def _is_layer_weight(parameter: ShardedParameter) -> bool:
    """
    Returns whether the parameter is the `weight` of a linear, embedding or convolution layer.

    transformers' `Conv1D` counts, since it is a linear layer.
    """
    return any(
        name == "weight" and any(kind.__name__ in _LAYERS for kind in type(module).__mro__)
        for module, name in parameter.places
    )


def weight_segments(
    parameters: Sequence[ShardedParameter], infos: TensorInfos, ranks: int, flat: Tensor
) -> dict[torch.dtype, tuple[Segment, ...]]:
    """
    Returns a `Segment` (an offset, a shape and shard bounds) for each parameter, which locates it in `flat`, the
    output of FSDP2's all-gather among `ranks` ranks. The segments are grouped by the dtype to view `flat` as.

    FSDP2 gathers parameters of mixed dtypes as bytes, and does not align them. A parameter that is misaligned for its
    dtype, or that holds no floats to quantize, is listed under `uint8` and sent uncompressed. These are also marked as
    uncompressed: 1-D parameters, those that `infos` marks as `exact`, and frozen tensors other than the weight of a
    linear, embedding or convolution layer.
    """
    sizes = [math.prod(parameter.shard_shape) * parameter.gathered_dtype.itemsize for parameter in parameters]
    offsets, pitch = _offsets(sizes, ranks, flat.nbytes)
    by_type: dict[torch.dtype, list[Segment]] = {}
    for parameter, offset, size in zip(parameters, offsets, sizes):
        dtype, shape, (key, exact) = parameter.gathered_dtype, parameter.shard_shape, infos[parameter]
        if offset % dtype.itemsize or pitch % dtype.itemsize or not _holds_roundable_floats(parameter):
            dtype, shape = torch.uint8, (size,)
        # A frozen mask or table always rounds the same way. Training would adapt to those rounded values, but the
        # saved model has the exact ones.
        is_table = not (parameter.requires_grad or _is_layer_weight(parameter))
        info = TensorInfo(key, exact or is_table or len(shape) == 1)
        segment = _segment(offset // dtype.itemsize, shape, info, ranks, pitch // dtype.itemsize)
        by_type.setdefault(dtype, []).append(segment)
    return {dtype: tuple(segments) for dtype, segments in by_type.items()}
