"""Launches Triton's kernels: one launch for all tiles of a message, whatever their codecs."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache, partial

import numpy
import torch
import triton
import triton.language as tl
from torch import Tensor

from ....codecs.tiles import TileTable
from ....codecs.transfer import to_device
from ..wire_format import Format
from .triton_tiles import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    QUANTIZED,
    decode_cast,
    decode_quantized,
    encode_cast,
    encode_quantized,
)


KINDS = {torch.float32: FLOAT32.value, torch.bfloat16: BFLOAT16.value, torch.float16: FLOAT16.value}
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
# The programs that share a tile when it is only decoded. The interpreter would run them one after the other.
_DECODERS = 4
# A table's columns: a tile's five fields, then its first byte, its kind, and where its means go.
_COLUMNS = tl.constexpr(8)


@triton.jit
def _decode_tile(
    row: tl.tensor,
    payloads: tl.tensor,
    senders: tl.tensor,
    pitch: tl.tensor,
    factor: tl.tensor,
    flat: tl.tensor,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    tile, rows, columns = flat + tl.load(row), tl.load(row + 1).to(tl.int32), tl.load(row + 2).to(tl.int32)
    records, kind = payloads + tl.load(row + 5), tl.load(row + 6)
    if FORMAT != 0:
        if kind == QUANTIZED:
            decode_quantized(records, senders, pitch, factor, tile, rows, columns, tl.load(row + 3), FORMAT, DTYPE)
    for KIND in tl.static_range(1, 4):
        if kind == KIND:
            decode_cast(records, senders, pitch, factor, tile, columns, KIND, DTYPE)


@triton.jit
def _encode_tile(
    row: tl.tensor,
    flat: tl.tensor,
    payload: tl.tensor,
    means: tl.tensor,
    salt: tl.tensor,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    tile, rows, columns = flat + tl.load(row), tl.load(row + 1).to(tl.int32), tl.load(row + 2).to(tl.int32)
    record, kind = payload + tl.load(row + 5), tl.load(row + 6)
    if FORMAT != 0:
        if kind == QUANTIZED:
            stride, key = tl.load(row + 3), tl.load(row + 4) + salt
            encode_quantized(tile, rows, columns, stride, key, record, means + tl.load(row + 7), FORMAT, DTYPE)
    for KIND in tl.static_range(1, 4):
        if kind == KIND:
            encode_cast(tile, columns, record, KIND, DTYPE)


# Nothing that follows from a bucket's size or place may set off another compilation.
@triton.jit(
    do_not_specialize=["flat", "incoming", "outgoing", "payloads", "payload", "means", "senders", "words", "salt"]
)
def exchange_kernel(  # type: ignore[no-untyped-def]  # Triton reads a launched kernel's annotations as argument types.
    flat,
    incoming,
    payloads,
    senders,
    words,
    factor,
    outgoing,
    payload,
    means,
    salt,
    DECODES: tl.constexpr,
    ENCODES: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """
    Decodes `payloads`, of `words` 8-byte words each, into `flat`, or encodes that into `payload`, or does both.
    `DECODES` and `ENCODES` hold a packed format, 0 if no tile is quantized, or -1 to leave that half out.
    """
    row = tl.program_id(0) * _COLUMNS
    if DECODES >= 0:
        _decode_tile(incoming + row, payloads, senders, words.to(tl.int64) * 8, factor, flat, DECODES, DTYPE)
        tl.debug_barrier()
    if ENCODES >= 0:
        _encode_tile(outgoing + row, flat, payload, means, salt, ENCODES, DTYPE)


def pack(format: Format | None) -> int:
    """`format` as one number, which every version of Triton takes as a constant."""
    return format.block * 32 + format.rotates * 16 + format.bits if format else 0


class Table:
    """
    The tiles of one launch.

    Args:
        tables: Tiles, each with their format or the type that they are cast to. All formats must be the same.
    """

    def __init__(self, tables: Sequence[tuple[Format | torch.dtype, TileTable]]) -> None:
        self.tables = tables
        self.format = pack(next((how for how, _ in tables if isinstance(how, Format)), None))
        tiles = numpy.concatenate([table.array for _, table in tables])
        kinds = [QUANTIZED.value if isinstance(how, Format) else KINDS[how] for how, _ in tables]
        kind = numpy.repeat(kinds, [len(table.tiles) for _, table in tables])
        room = (2 * tiles[:, 1] + tiles[:, 2]) * (kind == QUANTIZED.value)
        self.count, self.room = len(tiles), int(room.sum())
        # Copied once to each device. Only the stream that first asks is ordered after that copy.
        self.on = cache(partial(to_device, torch.from_numpy(numpy.column_stack([tiles, kind, room.cumsum() - room]))))


def launch(
    flat: Tensor, incoming: tuple[Table, Tensor, float] | None, outgoing: tuple[Table, Tensor, int] | None
) -> None:
    """
    Decodes into `flat`, encodes from it, or both. Both tables must then list the same tiles in the same order.

    Args:
        incoming: A table, the payloads `[senders, bytes]`, and the factor for their sum.
        outgoing: A table, the payload, and the salt of the random draws.
    """
    given = incoming or outgoing
    assert given is not None
    decoded, payloads, factor = incoming or (given[0], given[1][None], 1.0)
    encoded, payload, salt = outgoing or (given[0], given[1], 0)
    means = torch.empty(max(encoded.room, 1) if outgoing else 1, dtype=torch.float32, device=flat.device)
    grid = (given[0].count, 1 if outgoing or flat.is_cpu else _DECODERS)
    with nullcontext() if flat.is_cpu else torch.cuda.device(flat.device):
        exchange_kernel[grid](
            # The interpreter has no bfloat16.
            flat.view(torch.int16) if flat.dtype == torch.bfloat16 else flat,
            decoded.on(flat.device),
            payloads,
            len(payloads),
            payloads.stride(0) // 8,
            float(factor),
            encoded.on(flat.device),
            payload,
            means,
            # Always in int32's range, or its size would choose its type.
            (salt + 2**31) % 2**32 - 2**31,
            DECODES=decoded.format if incoming else -1,
            ENCODES=encoded.format if outgoing else -1,
            DTYPE=KINDS[flat.dtype],
            **OPTIONS,
        )
