"""Encodes or decodes all tiles of a payload together with Triton's kernels, where those run."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...codecs.base import Codec
from ...codecs.tables import CodecTables
from ...codecs.tiles import TileTable
from .kernels import give_up_on_triton, triton_for
from .wire_format import Format


if TYPE_CHECKING:
    from .kernels.triton_gpu import Table


_FUSED_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class FusedTables(CodecTables):
    """Fuses casts and at most one quantized format. Any other mix goes codec by codec."""

    def __init__(self, tables: Mapping[Codec, TileTable], is_one_shard: bool = False) -> None:
        super().__init__(tables, is_one_shard)
        quantized = [codec for codec in tables if isinstance(codec.wire, Format)]
        self._random = quantized[0] if quantized else None
        self._can_fuse = (
            len(tables) > 0
            and all(codec is self._random or codec.wire in _FUSED_TYPES for codec in tables)
            # Within a tile, the kernels' offsets have 32 bits.
            and all(tile.rows * tile.stride < 2**31 for codec in quantized for tile in tables[codec].tiles)
        )

    @cached_property
    def table(self) -> "Table":
        from .kernels.triton_gpu import Table

        tables = [(c.wire, table) for c, table in self._tables.items() if isinstance(c.wire, (Format, torch.dtype))]
        return Table(tables, self._is_one_shard)

    def encode(self, flat: Tensor, payload: Tensor, sender: int) -> None:
        if not self._launch("encode", flat, payload, self._random.salt(sender) if self._random else 0):
            super().encode(flat, payload, sender)

    def decode(self, payloads: Tensor, flat: Tensor) -> None:
        if not self._launch("decode", flat, payloads, 1 / payloads.shape[0]):
            super().decode(payloads, flat)

    def _launch(self, kernel: str, flat: Tensor, payload: Tensor, number: float) -> bool:
        """Returns whether Triton has done it. Triton compiles at a first launch, and may fail there in many ways."""
        if not (self._can_fuse and flat.dtype in _FUSED_TYPES and triton_for(device := flat.device)):
            return False
        # A failure of this copy is not Triton's.
        self.table.on(device)
        try:
            getattr(self.table, kernel)(flat, payload, number)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            give_up_on_triton(device, error)
            return False
        return True
