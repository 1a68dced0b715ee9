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
    Says how one parameter is to be compressed.

    Args:
        key: A number that identifies the parameter on all ranks, and seeds its stochastic rounding.
        exact: Whether the parameter is sent uncompressed, as when the option `exclude` names it.
    """

    key: int
    exact: bool


TensorInfos = Mapping[ShardedParameter, TensorInfo]


def _segment(offset: int, shard_shape: Sequence[int], info: TensorInfo, ranks: int, pitch: int) -> Segment:
    """
    Returns the `Segment` of a parameter whose shard starts at `offset` in each of `ranks` rows of `pitch` values.
    """
    if ranks == 1:
        return Segment(offset, tuple(shard_shape), info.key, info.exact)
    bounds = tuple(rank * math.prod(shard_shape) for rank in range(ranks + 1))
    return Segment(offset, (ranks * shard_shape[0], *shard_shape[1:]), info.key, info.exact, bounds, pitch)


def _offsets(sizes: Sequence[int], ranks: int, length: int) -> tuple[list[int], int]:
    """
    Returns where each parameter's shard starts in a row, and the length of a row, given the shards' `sizes`.

    It raises if `ranks` such rows do not add up to `length`, which means that FSDP2 has changed its layout.
    """
    *offsets, pitch = accumulate(sizes, initial=0)
    if ranks * pitch != length:
        raise RuntimeError(f"Hooks do not know how the FSDP2 of torch {torch.__version__} packs tensors. Set no hook.")
    return offsets, pitch


def gradient_segments(
    parameters: Sequence[ShardedParameter], infos: TensorInfos, ranks: int, length: int
) -> tuple[Segment, ...]:
    """
    Returns a `Segment` for each parameter, which locates its gradient in a reduction's flat input of `length` values.

    Args:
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
    Returns whether the parameter is gathered as real floating-point values of 16 bits or more.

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
    Returns a `Segment` for each parameter in the all-gather's output `flat`, grouped by the dtype to view `flat` as.

    FSDP2 gathers parameters of mixed dtypes as bytes, and does not align them. A parameter that is misaligned for its
    dtype, or that holds no floats to round, is listed under `uint8` and sent exactly. These are also marked as exact:
    1-D parameters, those in `exclude`, and frozen tensors that are not a layer's weight.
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
