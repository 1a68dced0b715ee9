"""
Codecs (compression formats) that only cast values to a floating-point type, as torch's `fp16_compress_hook` and
`bf16_compress_hook` do.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .base import Codec
from .tiles import Tile, TileTable


# On a CPU, tiles are handled in batches of about this many values, so that a batch stays in the cache.
_CPU_BATCH = 2**18


@dataclass
class _Batch:
    """
    A group of tiles (blocks of a flat tensor's values) whose encoded bytes are adjacent in the payload, the byte
    buffer that is sent. One torch operation can therefore copy the whole group.

    Attributes:
        start, stop: The range of the payload's bytes that the tiles take.
        runs: The slices of the flat tensor that hold the tiles' values. Tiles that are adjacent there share a slice.
        sizes: The number of values in each of `runs`.
    """

    start: int
    stop: int
    runs: list[slice] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)

    def add(self, tile: Tile, encoded_bytes: int) -> None:
        """
        Appends `tile`, a contiguous block of a flat tensor's values, to this batch of blocks that are copied together.

        The tile's encoding is `encoded_bytes` long, and must start at byte `self.stop` of the buffer that is sent.
        """
        if self.runs and self.runs[-1].stop == tile.offset:
            self.runs[-1] = slice(self.runs[-1].start, tile.offset + tile.size)
            self.sizes[-1] += tile.size
        else:
            self.runs.append(slice(tile.offset, tile.offset + tile.size))
            self.sizes.append(tile.size)
        self.stop += encoded_bytes

    def views(self, flat: Tensor) -> list[Tensor]:
        """
        Returns the values that this batch covers in the flat tensor `flat`, as one view for each contiguous range in
        `self.runs`.
        """
        return list(map(flat.__getitem__, self.runs))


@dataclass(frozen=True)
class CastCodec(Codec):
    """
    Encodes values by casting them to the floating-point type `dtype`.

    The encoded bytes are ordinary floats, so gloo's or NCCL's own all-reduce can sum them without decoding. The shapes
    of tensors play no part: each is treated as a vector.
    """

    dtype: torch.dtype

    @property
    def wire(self) -> torch.dtype:
        return self.dtype

    def for_vectors(self, dtype: torch.dtype) -> "CastCodec":
        """
        Returns the codec for tensors of type `dtype`. It casts them to the narrower of `self.dtype` and `dtype`, so
        that a cast never adds bytes.

        If both types are equally wide, the values keep their type `dtype`.
        """
        return CastCodec(self.dtype if dtype.itemsize > self.dtype.itemsize else dtype)

    def has_range_of(self, dtype: torch.dtype) -> bool:
        return torch.finfo(self.for_vectors(dtype).dtype).tiny <= torch.finfo(dtype).tiny

    def encoded_bytes(self, tile: Tile) -> int:
        return tile.size * self.dtype.itemsize

    def _batches(self, table: TileTable, is_cpu: bool) -> list[_Batch]:
        """
        Returns the tiles (blocks of a tensor's values) that `table` lists, grouped into batches that one torch
        operation can copy.

        A batch ends where the next tile's encoded bytes do not follow directly in the buffer that is sent. With
        `is_cpu`, it also ends once it holds 2**18 values or more, so that it fits in the CPU's cache. The result is
        cached in `table.derived`.
        """
        if (self, is_cpu) not in table.derived:
            batches = table.derived[self, is_cpu] = []
            most_bytes = _CPU_BATCH * self.dtype.itemsize if is_cpu else math.inf
            for tile, start in table:
                if not batches or batches[-1].stop != start or start - batches[-1].start >= most_bytes:
                    batches.append(_Batch(start, start))
                batches[-1].add(tile, self.encoded_bytes(tile))
        return table.derived[self, is_cpu]

    def encode(self, values: Tensor, table: TileTable, payload: Tensor, sender: int) -> None:
        for batch in self._batches(table, values.is_cpu):
            torch.cat(batch.views(values), out=payload[batch.start : batch.stop].view(self.dtype))

    def decode(self, payloads: Tensor, table: TileTable, out: Tensor, factor: float = 1.0) -> None:
        wide = torch.promote_types(self.dtype, torch.float32)
        for batch in self._batches(table, out.is_cpu):
            rows = payloads[:, batch.start : batch.stop].view(self.dtype)
            total = rows[0] if len(rows) == 1 and factor == 1 else _sum_rows(rows.to(wide) * factor)
            torch.split_with_sizes_copy(total.to(out.dtype), batch.sizes, out=batch.views(out))


@dataclass(frozen=True)
class Fp16Codec(CastCodec):
    """
    Sends values as float16, which is more precise than bfloat16 but has a narrow range.

    This class only casts. The code that sends the values makes up for the range, by scaling each tensor of a wider
    range by a power of two first.
    """

    dtype: torch.dtype = torch.float16
    average_error_bound = 2e-3


@dataclass(frozen=True)
class Bf16Codec(CastCodec):
    """Sends values as bfloat16, which has the range of float32, so float32 gradients need no scaling."""

    dtype: torch.dtype = torch.bfloat16
    average_error_bound = 1e-2


@dataclass(frozen=True)
class ExactCodec(CastCodec):
    """
    Sends values unchanged, in their own type.

    The field `dtype` is float64, but nothing is cast to float64. Callers encode with the codec that `for_vectors`
    returns, which uses the narrower of float64 and the values' type, and so always the values' type.
    """

    dtype: torch.dtype = torch.float64
    average_error_bound = 1e-6


EXACT = ExactCodec()


def _sum_rows(rows: Tensor) -> Tensor:
    """
    Returns the sum of the rows of a matrix. The sum is built in the first row, which is overwritten.

    The rows are added from first to last, as the Triton kernel that decodes on a GPU adds them, so that both give the
    same bits. `torch.sum` would choose an order that depends on the length of the rows, and so round differently.
    """
    for row in rows[1:]:
        rows[0].add_(row)
    return rows[0]
