"""Sends values in a floating-point type, as torch's `fp16_compress_hook` and `bf16_compress_hook` do."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .base import Codec
from .tiles import Tile, TileTable


# Values summed at once on a CPU, which should stay in its cache.
_CPU_BATCH = 2**18


@dataclass
class _Batch:
    """
    Tiles that one operation copies to or from the payload's bytes `start:stop`.

    Attributes:
        runs: The tiles' places in the flat tensor. Tiles that lie end to end there share a run.
        sizes: The length of each run.
    """

    start: int
    stop: int
    runs: list[slice] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)

    def add(self, tile: Tile, encoded_bytes: int) -> None:
        follows_last = bool(self.runs) and self.runs[-1].stop == tile.offset
        self.runs.append(slice(self.runs.pop().start if follows_last else tile.offset, tile.offset + tile.size))
        self.sizes.append(tile.size + (self.sizes.pop() if follows_last else 0))
        self.stop += encoded_bytes

    def views(self, flat: Tensor) -> list[Tensor]:
        return list(map(flat.__getitem__, self.runs))


@dataclass(frozen=True)
class CastCodec(Codec):
    """Rounds each value to `dtype`, a type that the backend can sum in an all-reduce. Its tiles have one row."""

    dtype: torch.dtype

    @property
    def wire(self) -> torch.dtype:
        return self.dtype

    def for_vectors(self, dtype: torch.dtype) -> "CastCodec":
        """This codec, or one of `dtype` itself if that is no wider."""
        return CastCodec(self.dtype if dtype.itemsize > self.dtype.itemsize else dtype)

    def has_range_of(self, dtype: torch.dtype) -> bool:
        return torch.finfo(self.for_vectors(dtype).dtype).tiny <= torch.finfo(dtype).tiny

    def encoded_bytes(self, tile: Tile) -> int:
        return tile.size * self.dtype.itemsize

    def _batches(self, table: TileTable, is_cpu: bool) -> list[_Batch]:
        """Groups the tiles whose bytes lie end to end in the payload. The result is kept with the table."""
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
            total = rows[0] if len(rows) == factor == 1 else _sum_rows(rows.to(wide) * factor)
            torch.split_with_sizes_copy(total.to(out.dtype), batch.sizes, out=batch.views(out))


@dataclass(frozen=True)
class Fp16Codec(CastCodec):
    """Sends float16, which is finer than bfloat16. Its collective scales each tensor into its range."""

    dtype: torch.dtype = torch.float16
    average_error_bound = 2e-3


@dataclass(frozen=True)
class Bf16Codec(CastCodec):
    """Sends bfloat16, which has the range of float32."""

    dtype: torch.dtype = torch.bfloat16
    average_error_bound = 1e-2


@dataclass(frozen=True)
class ExactCodec(CastCodec):
    """Sends values unchanged: `for_vectors` gives their own type, since none is wider than float64."""

    dtype: torch.dtype = torch.float64
    average_error_bound = 1e-6


EXACT = ExactCodec()


def _sum_rows(rows: Tensor) -> Tensor:
    """Adds in place and in order, as Triton's kernel does. The order of `sum` depends on the rows' length."""
    for row in rows[1:]:
        rows[0].add_(row)
    return rows[0]
