"""Holds subclasses of `CodecTables` and `Scaler` that hand a whole bucket to Triton's kernels, where Triton runs."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...codecs.base import Codec
from ...codecs.tables import CodecTables
from ...codecs.tiles import TileTable
from ...collectives.scaler import Scaler
from .kernels import give_up_on_triton, triton_for
from .wire_format import Format


if TYPE_CHECKING:
    from .kernels.triton_gpu import Table
    from .kernels.triton_scaling import ScalingTable


_FUSED_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class FusedTables(CodecTables):
    """
    Encodes or decodes all tiles (pieces of gradient matrices) of one message with a single Triton kernel, even if the
    tiles have different codecs.

    The kernel takes casts to float32, bfloat16 and float16, and at most one quantizing codec. The base class calls
    each codec in turn for any other mix of codecs, for gradients of another type, for a tile that spans `2**31` values
    or more, and where Triton does not run.
    """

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
        salt = self._random.salt(sender) if self._random else 0
        if not (self._uses_triton(flat) and _launch(self.table, self.table.encode, flat, payload, salt)):
            super().encode(flat, payload, sender)

    def decode(self, payloads: Tensor, flat: Tensor) -> None:
        factor = 1 / payloads.shape[0]
        if not (self._uses_triton(flat) and _launch(self.table, self.table.decode, flat, payloads, factor)):
            super().decode(payloads, flat)

    def _uses_triton(self, flat: Tensor) -> bool:
        return self._can_fuse and flat.dtype in _FUSED_TYPES and triton_for(flat.device)


class FusedScaler(Scaler):
    """
    Scales the gradients in a flat tensor into float16's range and back, with one Triton launch for all gradients.

    The base class, which takes launches for each gradient, does the work if the flat tensor is not float32 or Triton
    does not run.
    """

    @cached_property
    def table(self) -> "ScalingTable":
        from .kernels.triton_scaling import ScalingTable

        return ScalingTable(self.segments)

    def find_peaks(self, flat: Tensor) -> Tensor:
        if self._uses_triton(flat):
            peaks = flat.new_zeros(len(self.segments))
            if _launch(self.table, self.table.find_peaks, flat, peaks):
                return peaks
        return super().find_peaks(flat)

    def scale(self, flat: Tensor, largest: Tensor, message: Tensor | None = None, divisor: int = 1) -> None:
        if not (self._uses_triton(flat) and _launch(self.table, self.table.scale, flat, largest, message, divisor)):
            super().scale(flat, largest, message, divisor)

    def unscale(self, flat: Tensor, largest: Tensor, message: Tensor | None = None) -> None:
        if not (self._uses_triton(flat) and _launch(self.table, self.table.unscale, flat, largest, message)):
            super().unscale(flat, largest, message)

    def _uses_triton(self, flat: Tensor) -> bool:
        return flat.dtype == torch.float32 and triton_for(flat.device)


def _launch(table: "Table | ScalingTable", method: Callable[..., None], flat: Tensor, *arguments: object) -> bool:
    """
    Calls `method(flat, table.on(flat.device), *arguments)`, and returns whether that launched its Triton kernels.

    `table` describes where the gradients lie in `flat`, and `method` is one of its methods. Triton compiles a kernel
    at its first launch, and can fail there in many ways. This function then prints the cause, turns Triton off for
    this type of device and returns false, and the caller must use torch operations. An out-of-memory error is raised
    instead.
    """
    # Outside the `try`, since a failure of this copy is not Triton's.
    table_on_device = table.on(flat.device)
    try:
        # Triton launches on the current GPU, whichever holds the tensors. Entering a context takes the host some time.
        if flat.is_cuda and flat.get_device() != torch.cuda.current_device():
            with torch.cuda.device(flat.device):
                method(flat, table_on_device, *arguments)
        else:
            method(flat, table_on_device, *arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        give_up_on_triton(flat.device, error)
        return False
    return True
