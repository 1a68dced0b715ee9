"""Launches Triton's kernels on all tiles of a message at once, whatever their codecs."""

from collections.abc import Sequence
from functools import cache, partial

import numpy
import torch
import triton
import triton.language as tl
from torch import Tensor

from ....codecs.tiles import TileTable
from ....codecs.transfer import to_device
from ..wire_format import Format
from .triton_balance import finish, scratch_floats, sum_sizes, sum_squares
from .triton_tiles import decode_cast, decode_quantized, divider_for, encode_cast, encode_quantized, sections
from .triton_values import BFLOAT16, FLOAT16, FLOAT32, QUANTIZED, WINDOW, mix


KINDS = {torch.float32: FLOAT32.value, torch.bfloat16: BFLOAT16.value, torch.float16: FLOAT16.value}
# With 128 registers a thread, an SM holds 16 warps. ROCm has no such option.
_REGISTERS = {} if torch.version.hip else {"maxnreg": 128}
# The rows of a strip. A tall one takes fewer instructions a value, and a low one lets more programs share a tile.
_TALL, _LOW = tl.constexpr(128), tl.constexpr(16)
# A tile's programs, as far as a launch then has this many. A usual tile is 16 windows.
_MOST_PARTS, _ENOUGH_PROGRAMS = 16, 512
# From this many tiles on, one program takes each through all stages of encoding, in one launch.
MANY_TILES = 64
# A table's columns: a tile's five fields, then its first byte, its kind, its strips' height, its scratch memory and
# its `divider_for`.
_COLUMNS = tl.constexpr(10)


@triton.jit
def _tile_of(row: tl.tensor, flat: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    rows, columns, stride = tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
    return flat + tl.load(row), rows.to(tl.int32), columns.to(tl.int32), stride.to(tl.int32)


# Nothing that follows from a bucket's size or place may set off another compilation.
@triton.jit(do_not_specialize=["flat", "table", "payloads", "senders", "words"])
def decode_kernel(  # type: ignore[no-untyped-def]  # Triton reads a launched kernel's annotations as argument types.
    flat, table, payloads, senders, words, factor, FORMAT: tl.constexpr, DTYPE: tl.constexpr
) -> None:
    """Decodes `payloads`, of `words` 8-byte words each. `FORMAT` is a packed format, or 0 if no tile is quantized."""
    row, pitch = table + tl.program_id(0) * _COLUMNS, words.to(tl.int64) * 8
    tile, rows, columns, stride = _tile_of(row, flat)
    records, kind = payloads + tl.load(row + 5), tl.load(row + 6)
    if FORMAT != 0:
        if kind == QUANTIZED:
            decode_quantized(
                records, senders, pitch, factor, tile, rows, columns, stride, tl.load(row + 9), FORMAT, DTYPE
            )
    for KIND in tl.static_range(1, 4):
        if kind == KIND:
            decode_cast(records, senders, pitch, factor, tile, columns, KIND, DTYPE)


@triton.jit
def _encode_stage(
    flat: tl.tensor,
    row: tl.tensor,
    payload: tl.tensor,
    scratch: tl.tensor,
    salt: tl.tensor,
    STAGE: tl.constexpr,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Each stage reads the table anew, so that none keeps registers for the next."""
    tile, rows, columns, stride = _tile_of(row, flat)
    record, kind = payload + tl.load(row + 5), tl.load(row + 6)
    if FORMAT != 0:
        if kind == QUANTIZED:
            height, own = tl.load(row + 7).to(tl.int32), scratch + tl.load(row + 8)
            codes = sections(record, rows, columns, FORMAT)[2]
            if STAGE == 0:
                if height == _TALL:
                    sum_sizes(tile, rows, columns, stride, own, _TALL, DTYPE)
                else:
                    sum_sizes(tile, rows, columns, stride, own, _LOW, DTYPE)
            elif STAGE == 1:
                if height == _TALL:
                    sum_squares(tile, rows, columns, stride, own, codes, _TALL, DTYPE)
                else:
                    sum_squares(tile, rows, columns, stride, own, codes, _LOW, DTYPE)
            else:
                unit, gain, mantissas = finish(rows, columns, tl.cdiv(rows, height), own, codes)
                seed, divider = mix(mix(tl.load(row + 4) + salt) + mantissas.to(tl.uint32)), tl.load(row + 9)
                encode_quantized(tile, rows, columns, stride, divider, record, own, unit, gain, seed, FORMAT, DTYPE)
    if STAGE == 2:
        for KIND in tl.static_range(1, 4):
            if kind == KIND:
                encode_cast(tile, columns, record, KIND, DTYPE)


@triton.jit(do_not_specialize=["flat", "table", "payload", "scratch", "salt", "stages"])
def encode_kernel(  # type: ignore[no-untyped-def]
    flat, table, payload, scratch, salt, stages, FORMAT: tl.constexpr, DTYPE: tl.constexpr
) -> None:
    """Runs the `stages`, which are a bit each. Only a tile's sole program may run several in one launch."""
    row = table + tl.program_id(0) * _COLUMNS
    for STAGE in tl.static_range(3):
        if stages >> STAGE & 1 != 0:
            _encode_stage(flat, row, payload, scratch, salt, STAGE, FORMAT, DTYPE)
            tl.debug_barrier()


def pack(format: Format | None) -> int:
    """`format` as one number, which every version of Triton takes as a constant."""
    return format.block * 32 + format.rotates * 16 + format.bits if format else 0


def _as_argument(flat: Tensor) -> Tensor:
    # The interpreter has no bfloat16.
    return flat.view(torch.int16) if flat.dtype == torch.bfloat16 else flat


class Table:
    """
    The tiles of one message, and how they are launched.

    Args:
        tables: Tiles, each with their format or the type that they are cast to. All formats must be the same.
        is_one_shard: Whether they are few, so that many programs should share each. The strips follow from this and
            not from the number of tiles, which would make a tile's sums depend on its bucket.

    Attributes:
        parts: The programs that share a tile when it is decoded.
        encodings: For each launch that encodes, its stages and the programs that share a tile.
    """

    def __init__(self, tables: Sequence[tuple[Format | torch.dtype, TileTable]], is_one_shard: bool) -> None:
        self.tables = tables
        format = next((how for how, _ in tables if isinstance(how, Format)), None)
        self.format = pack(format)
        # A rotation needs more registers for each value, so more threads share a window.
        self.options = {"num_warps": 16 if format and format.rotates else 8, **_REGISTERS}
        tiles = numpy.concatenate([table.array for _, table in tables])
        kinds = [QUANTIZED.value if isinstance(how, Format) else KINDS[how] for how, _ in tables]
        kind = numpy.repeat(kinds, [len(table.tiles) for _, table in tables])
        rows, columns = tiles[:, 1], tiles[:, 2]
        is_low = (columns > 64) & (is_one_shard | (rows < 64))
        height = numpy.where(is_low, _LOW.value, _TALL.value)
        room = scratch_floats(rows, columns, -(-rows // height)) * (kind == QUANTIZED.value)
        self.array = numpy.column_stack(
            [tiles, kind, height, room.cumsum() - room, [*map(divider_for, columns.tolist())]]
        )
        self.count, self.room = len(tiles), max(int(room.sum()), 1)
        shares = numpy.maximum(-(-rows * columns // WINDOW.value), -(-rows // height))
        self.parts = min(-(-_ENOUGH_PROGRAMS // self.count), _MOST_PARTS, int(shares.max()))
        if not self.format:
            self.encodings = [(4, self.parts)]
        else:
            self.encodings = [(7, 1)] if self.count >= MANY_TILES else [(stage, self.parts) for stage in (1, 2, 4)]
        # Copied once to each device. Only the stream that first asks is ordered after that copy.
        self.on = cache(partial(to_device, torch.from_numpy(self.array)))

    def encode(self, flat: Tensor, table: Tensor, payload: Tensor, salt: int) -> None:
        """Writes the tiles of `flat` into `payload`. `table` is what `on` gives for their device."""
        # Only quantized tiles use the scratch memory. Without any, the kernel still needs a pointer.
        scratch = flat.new_empty(self.room, dtype=torch.float32) if self.format else table
        # The salt stays in int32's range, or its size would choose its type.
        arguments = _as_argument(flat), table, payload, scratch, (salt + 2**31) % 2**32 - 2**31
        for stages, parts in self.encodings:
            kernel, kind = encode_kernel[self.count, parts], KINDS[flat.dtype]
            kernel(*arguments, stages, self.format, kind, enable_fp_fusion=True, **self.options)

    def decode(self, flat: Tensor, table: Tensor, payloads: Tensor, factor: float) -> None:
        """Writes into `flat` the sum of the rows of `payloads`, each times `factor`."""
        arguments = _as_argument(flat), table, payloads, payloads.shape[0], payloads.stride(0) // 8, factor
        kernel, kind = decode_kernel[self.count, self.parts], KINDS[flat.dtype]
        kernel(*arguments, self.format, kind, enable_fp_fusion=False, **self.options)
