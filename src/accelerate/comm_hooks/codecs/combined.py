"""Encodes and decodes the tiles of several codecs together: on a GPU in one launch, and otherwise codec by codec."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .base import Codec
from .kernels import give_up_on_triton, triton_for
from .tiles import TileTable
from .wire_format import Format


if TYPE_CHECKING:
    from .kernels.triton_gpu import Table


_FUSED_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class CombinedTables:
    """The tiles of one payload, by codec."""

    def __init__(self, tables: Mapping[Codec, TileTable]) -> None:
        self._tables = tables
        quantized = [codec for codec in tables if isinstance(codec.wire, Format)]
        self._random = quantized[0] if quantized else None
        self._can_fuse = len(quantized) <= 1 and all(c is self._random or c.wire in _FUSED_TYPES for c in tables)

    @cached_property
    def _fused(self) -> "Table":
        from .kernels.triton_gpu import Table

        return Table([(codec.wire, table) for codec, table in self._tables.items() if codec.wire is not None])

    def fuses(self, flat: Tensor) -> bool:
        """Whether one launch takes all tiles."""
        return bool(self._tables and self._can_fuse and flat.dtype in _FUSED_TYPES and triton_for(flat.device))

    def _outgoing(self, payload: Tensor, sender: int) -> "tuple[Table, Tensor, int]":
        return self._fused, payload, self._random.salt(sender) if self._random else 0

    def encode(self, flat: Tensor, payload: Tensor, sender: int) -> None:
        if not (self.fuses(flat) and _launch(flat, None, self._outgoing(payload, sender))):
            for codec, table in self._tables.items():
                codec.encode(flat, table, payload, sender)

    def decode(self, payloads: Tensor, flat: Tensor) -> None:
        """Writes into `flat` the mean of the rows of `payloads`."""
        if not (self.fuses(flat) and _launch(flat, (self._fused, payloads, 1 / len(payloads)), None)):
            for codec, table in self._tables.items():
                codec.decode(payloads, table, flat, factor=1 / len(payloads))

    def recode(self, payloads: Tensor, flat: Tensor, back: "CombinedTables", payload: Tensor, sender: int) -> None:
        """`decode`, and then `back.encode`. `back` must list the same tiles in the same order."""
        fuses = self.fuses(flat) and back.fuses(flat)
        if not (fuses and _launch(flat, (self._fused, payloads, 1 / len(payloads)), back._outgoing(payload, sender))):
            self.decode(payloads, flat)
            back.encode(flat, payload, sender)


def _launch(
    flat: Tensor, incoming: "tuple[Table, Tensor, float] | None", outgoing: "tuple[Table, Tensor, int] | None"
) -> bool:
    """Whether Triton has done it. Triton compiles at a first launch, and may fail there in many ways."""
    from .kernels import triton_gpu

    try:
        triton_gpu.launch(flat, incoming, outgoing)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        give_up_on_triton(flat.device, error)
        return False
    return True
