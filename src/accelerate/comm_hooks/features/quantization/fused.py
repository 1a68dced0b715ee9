"""Encodes or decodes all tiles of a payload in one launch of Triton's kernels, where those run."""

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

    def __init__(self, tables: Mapping[Codec, TileTable]) -> None:
        super().__init__(tables)
        quantized = [codec for codec in tables if isinstance(codec.wire, Format)]
        self._random = quantized[0] if quantized else None
        self._can_fuse = len(quantized) <= 1 and all(c is self._random or c.wire in _FUSED_TYPES for c in tables)

    @cached_property
    def _fused(self) -> "Table":
        from .kernels.triton_gpu import Table

        return Table(
            [(c.wire, table) for c, table in self._tables.items() if isinstance(c.wire, (Format, torch.dtype))]
        )

    def fuses(self, flat: Tensor) -> bool:
        return bool(self._tables and self._can_fuse and flat.dtype in _FUSED_TYPES and triton_for(flat.device))

    def _outgoing(self, payload: Tensor, sender: int) -> "tuple[Table, Tensor, int]":
        return self._fused, payload, self._random.salt(sender) if self._random else 0

    def encode(self, flat: Tensor, payload: Tensor, sender: int) -> None:
        if not (self.fuses(flat) and _launch(flat, None, self._outgoing(payload, sender))):
            super().encode(flat, payload, sender)

    def decode(self, payloads: Tensor, flat: Tensor) -> None:
        if not (self.fuses(flat) and _launch(flat, (self._fused, payloads, 1 / len(payloads)), None)):
            super().decode(payloads, flat)

    def recode(self, payloads: Tensor, flat: Tensor, back: "FusedTables", payload: Tensor, sender: int) -> None:
        fuses = self.fuses(flat) and back.fuses(flat)
        if not (fuses and _launch(flat, (self._fused, payloads, 1 / len(payloads)), back._outgoing(payload, sender))):
            super().recode(payloads, flat, back, payload, sender)


def _launch(
    flat: Tensor, incoming: "tuple[Table, Tensor, float] | None", outgoing: "tuple[Table, Tensor, int] | None"
) -> bool:
    """Returns whether the launch worked. Triton compiles at a first launch, and may fail there in many ways."""
    from .kernels import triton_gpu

    try:
        triton_gpu.launch(flat, incoming, outgoing)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        give_up_on_triton(flat.device, error)
        return False
    return True
