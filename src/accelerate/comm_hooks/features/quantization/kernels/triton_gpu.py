"""
Launches the Triton kernels that encode or decode all tiles of a message at once. Start reading at `Table`.

A tile is a piece of a gradient that is encoded by itself. One message may mix quantized tiles with tiles that are only
cast to a floating-point type. The first axis of a kernel's grid selects the tile, and the Triton programs along the
second axis share the work on that tile.
"""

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
# Caps each thread at 128 registers, so that a multiprocessor (SM) can hold 16 warps. ROCm has no such option.
_REGISTERS = {} if torch.version.hip else {"maxnreg": 128}
# The two heights of a strip, which is the group of rows that a program sums at once. A tall strip takes fewer
# instructions for each value, and a low strip lets more programs share a tile.
_TALL, _LOW = tl.constexpr(128), tl.constexpr(16)
# At most 16 programs share a tile, since a usual tile has 16 times `WINDOW` values. A tile gets fewer programs if
# that still gives the launch `_ENOUGH_PROGRAMS` in all.
_MOST_PARTS, _ENOUGH_PROGRAMS = 16, 512
# With this many tiles or more, each tile gets a single program, which runs all stages of encoding in one launch.
MANY_TILES = 64
# The columns of the table, which has a row for each tile: 0 offset, 1 rows, 2 columns, 3 stride, 4 key, 5 first byte
# in the payload, 6 kind, 7 height of the strips, 8 offset in the scratch memory, 9 `divider_for(columns)`.
_COLUMNS = tl.constexpr(10)


@triton.jit
def _tile_of(row: tl.tensor, flat: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """
    Returns a pointer to one tile (a piece of a gradient matrix) within `flat`, its numbers of rows and columns, and
    its row stride.

    `row` points to the tile's entry in `Table.array`, which starts with the tile's offset and those three numbers.
    """
    rows, columns, stride = tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
    return flat + tl.load(row), rows.to(tl.int32), columns.to(tl.int32), stride.to(tl.int32)


# Triton would compile again for other values or alignments of these arguments, which differ from bucket to bucket.
@triton.jit(do_not_specialize=["flat", "table", "payloads", "senders", "words"])
def decode_kernel(  # type: ignore[no-untyped-def]  # Triton reads a launched kernel's annotations as argument types.
    flat, table, payloads, senders, words, factor, FORMAT: tl.constexpr, DTYPE: tl.constexpr
) -> None:
    """
    Decodes each tile in `table` from all senders, and writes the sum times `factor` into `flat`.

    Each row of `table` describes one tile (a piece of a gradient matrix), and the grid's first axis selects the row.
    `payloads` holds the messages of `senders` ranks, which start `words` 8-byte words apart. `FORMAT` is the
    quantizer's `Format` as one integer, or 0 if no tile is quantized. `DTYPE` names the type of `flat`.
    """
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
    """
    Runs stage `STAGE` (0, 1 or 2) of encoding one tile (a piece of a gradient matrix) from `flat` into `payload`.

    `row` points to the tile's entry in `Table.array`. `salt` goes into the random seed. `FORMAT` is the quantizer's
    `Format` as one integer, or 0 if no tile is quantized. `DTYPE` names the type of `flat`.

    For a quantized tile, stages 0 and 1 write to `scratch` the sums that give each row and column a scale factor, and
    stage 2 finishes the scales and rounds the values. A tile that is only cast needs only stage 2. Each stage reads
    `row` again, so that no stage has to keep values in registers for the next.
    """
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
    """
    Encodes each tile in `table` from `flat` into `payload`. Bit `k` of `stages` says whether stage `k` runs.

    Each row of `table` describes one tile (a piece of a gradient matrix), and the grid's first axis selects the row.
    Stages 0 and 1 write to `scratch` the sums that give each row and column of a tile a scale factor, and stage 2
    rounds or casts the values. `salt` goes into the random seeds. `FORMAT` is the quantizer's `Format` as one integer,
    or 0 if no tile is quantized. `DTYPE` names the type of `flat`.

    A stage needs the complete result of the stage before it, and Triton programs (thread blocks) cannot wait for each
    other within a launch. One launch may therefore run several stages only if each tile has a single program.
    """
    row = table + tl.program_id(0) * _COLUMNS
    for STAGE in tl.static_range(3):
        if stages >> STAGE & 1 != 0:
            _encode_stage(flat, row, payload, scratch, salt, STAGE, FORMAT, DTYPE)
            tl.debug_barrier()


def pack(format: Format | None) -> int:
    """
    Returns the quantizer's settings `format` as one integer, `block * 32 + rotates * 16 + bits`, or 0 for `None`.

    The kernels take this form, because every version of Triton accepts an integer as a compile-time constant.
    """
    return format.block * 32 + format.rotates * 16 + format.bits if format else 0


def _as_argument(flat: Tensor) -> Tensor:
    """Returns `flat` as a kernel takes it. bfloat16 is viewed as int16, since Triton's interpreter lacks the type."""
    # The interpreter has no bfloat16.
    return flat.view(torch.int16) if flat.dtype == torch.bfloat16 else flat


class Table:
    """
    Describes the tiles of one message to Triton's kernels, and launches the kernels that encode and decode them.

    A tile is a piece of a gradient that is encoded by itself. A table is built once for a message's layout and then
    reused in every step.

    Args:
        tables: Pairs of an encoding and the tiles that use it. An encoding is a quantized `Format`, or the
            floating-point type to which the tiles are cast. All quantized tiles must have the same format.
        is_one_shard: Whether the message holds only the slice of the gradients that one rank averages. Such a message
            has few tiles, so each tile is cut into *strips* of few rows, which many Triton programs (thread blocks)
            can share. The strips' height must not follow from the actual number of tiles, because the rounding of a
            tile's sums would then depend on DDP's buckets.

    Attributes:
        array: The table that the kernels read, with a row for each tile.
        count: The number of tiles.
        room: The number of float32 values of scratch memory that encoding needs.
        parts: The number of programs that share a tile when it is decoded.
        encodings: A pair for each launch of `encode_kernel`: the bit mask of its stages, and the number of programs
            for each tile.
        on: A function that returns `array` as a tensor on a given device.
    """

    def __init__(self, tables: Sequence[tuple[Format | torch.dtype, TileTable]], is_one_shard: bool) -> None:
        self.tables = tables
        format = next((how for how, _ in tables if isinstance(how, Format)), None)
        self.format = pack(format)
        # A rotation needs more registers for each value, so a program's values are spread over more threads.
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
        # The masks 1, 2 and 4 select stages 0, 1 and 2, and the mask 7 selects all three.
        if not self.format:
            self.encodings = [(4, self.parts)]
        else:
            self.encodings = [(7, 1)] if self.count >= MANY_TILES else [(stage, self.parts) for stage in (1, 2, 4)]
        # The table is copied to each device once. Only the stream that first asks is sure to run after the copy.
        self.on = cache(partial(to_device, torch.from_numpy(self.array)))

    def encode(self, flat: Tensor, table: Tensor, payload: Tensor, salt: int) -> None:
        """
        Launches the kernels that encode the tiles of `flat` into the bytes `payload`.

        `table` must be `self.on(flat.device)`, which lists the tiles (pieces of gradient matrices). `salt` goes into
        the random seeds, and differs between the sending ranks.
        """
        # Only quantized tiles use the scratch memory. Without any, the kernel still needs a pointer.
        scratch = flat.new_empty(self.room, dtype=torch.float32) if self.format else table
        # Triton picks an integer's type by its value, so the salt is wrapped into int32's range to keep one type.
        arguments = _as_argument(flat), table, payload, scratch, (salt + 2**31) % 2**32 - 2**31
        for stages, parts in self.encodings:
            kernel, kind = encode_kernel[self.count, parts], KINDS[flat.dtype]
            kernel(*arguments, stages, self.format, kind, enable_fp_fusion=True, **self.options)

    def decode(self, flat: Tensor, table: Tensor, payloads: Tensor, factor: float) -> None:
        """
        Launches the kernel that decodes each sender's row of `payloads`, and writes the sum times `factor` to `flat`.

        `table` must be `self.on(flat.device)`, which lists the tiles (pieces of gradient matrices) to write.
        `payloads` has a row of bytes from each sending rank.
        """
        arguments = _as_argument(flat), table, payloads, payloads.shape[0], payloads.stride(0) // 8, factor
        kernel, kind = decode_kernel[self.count, self.parts], KINDS[flat.dtype]
        kernel(*arguments, self.format, kind, enable_fp_fusion=False, **self.options)
