"""Each codec alone, on one core and with no network, beside a copy and beside the torch operations."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from statistics import median

import torch
from network import Hosts

from accelerate.comm_hooks.codecs.tiles import Tile, TileTable, split_into_tiles
from accelerate.comm_hooks.features.bench.workload import ByteGPT
from accelerate.comm_hooks.features.quantization.codecs import Int1Codec, Int2Codec, Int4Codec, Int8Codec
from accelerate.comm_hooks.features.quantization.kernels import numba_cpu, torch_ops


CODECS = {"int8": Int8Codec(), "int4": Int4Codec(), "int2": Int2Codec(), "int1": Int1Codec()}
KERNELS = {"numba": numba_cpu, "torch": torch_ops}
WIDTHS = {"reference": 384, "ten_times": 1216}
ROUNDS = 9


def reference_tiles(width: int = WIDTHS["reference"]) -> list[Tile]:
    """Those of the reference model's matrices, side by side."""
    tiles: list[Tile] = []
    for parameter in ByteGPT(width, 6, 64).parameters():
        if parameter.dim() == 2:
            rows, columns = parameter.shape
            tiles += split_into_tiles(Tile(sum(tile.size for tile in tiles), rows, columns, columns))
    return tiles


def encoded_bytes(name: str) -> int:
    """Of the reference model's gradients, with its vectors in their own type or in 16 bits."""
    codec, vectors = CODECS[name], [len(p) for p in ByteGPT(384, 6, 64).parameters() if p.dim() == 1]
    matrices = sum(map(codec.encoded_bytes, reference_tiles()))
    return matrices + sum(size * (4 if size < codec.smallest_tensor else 2) for size in vectors)


def _cases(width: int, paths: Iterable[str]) -> tuple[dict[str, Callable[[], object]], int]:
    """What to time at one width, and the number of values."""
    tiles = reference_tiles(width)
    values = torch.randn(sum(tile.size for tile in tiles))
    out = torch.zeros_like(values)
    cases: dict[str, Callable[[], object]] = {"copy": partial(out.copy_, values)}
    for name, codec in CODECS.items():
        edges = torch.tensor([0, *map(codec.encoded_bytes, tiles)]).cumsum(0).tolist()
        table, payload = TileTable(tiles, edges[:-1]), torch.zeros(1, edges[-1], dtype=torch.uint8)
        for path in paths:
            cases[f"{name} {path} encode"] = partial(KERNELS[path].encode, codec.format, values, table, payload[0], 0)
            cases[f"{name} {path} decode"] = partial(KERNELS[path].decode, codec.format, payload, table, out, 1.0)
    return cases, len(values)


def measure_codecs(hosts: Hosts) -> dict:
    """Nanoseconds an element, by size. The cases take turns, so that a drift falls on all."""
    torch.set_num_threads(1)
    sizes = {size: _cases(width, KERNELS if size == "reference" else ["numba"]) for size, width in WIDTHS.items()}
    times: dict[str, dict[str, list[float]]] = {size: defaultdict(list) for size in sizes}
    for _ in range(ROUNDS):
        for size, (cases, count) in sizes.items():
            for name, case in cases.items():
                start = time.perf_counter()
                case()
                times[size][name].append(1e9 * (time.perf_counter() - start) / count)
    return {size: {name: median(each) for name, each in own.items()} for size, own in times.items()}
