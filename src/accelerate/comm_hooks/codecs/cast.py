"""Sends values in a floating-point type, as torch's `fp16_compress_hook` and `bf16_compress_hook` do."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .base import Codec
from .tiles import Tile, TileTable


# Values summed at once on a CPU, which should stay in its cache.
_CPU_BATCH = 2**18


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

    def _batches(self, table: TileTable, flat: Tensor) -> Iterator[tuple[list[Tensor], slice]]:
        """Groups tiles whose bytes are adjacent in the payload. Yields their values, and their byte range."""
        views: list[Tensor] = []
        first = last = 0
        for tile, start in table:
            if views and (start != last or (flat.is_cpu and last - first >= _CPU_BATCH * self.dtype.itemsize)):
                yield views, slice(first, last)
                views = []
            first, last = first if views else start, start + self.encoded_bytes(tile)
            views.append(flat[tile.offset : tile.offset + tile.size])
        if views:
            yield views, slice(first, last)

    def encode(self, values: Tensor, table: TileTable, payload: Tensor, sender: int) -> None:
        for views, where in self._batches(table, values):
            torch.cat(views, out=payload[where].view(self.dtype))

    def decode(self, payloads: Tensor, table: TileTable, out: Tensor, factor: float = 1.0) -> None:
        wide = torch.promote_types(self.dtype, torch.float32)
        for views, where in self._batches(table, out):
            rows = payloads[:, where].view(self.dtype)
            total = rows[0] if len(rows) == factor == 1 else _sum_rows(rows.to(wide) * factor)
            torch.split_with_sizes_copy(total.to(out.dtype), [len(view) for view in views], out=views)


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
