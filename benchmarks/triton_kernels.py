"""Compiles Triton's kernels for two GPU architectures under two Tritons, and reads the binaries. It needs no GPU."""

import json
import math
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import FrameType

import torch
from cluster import NEWEST_PYTHON

from accelerate.comm_hooks.collectives.encoded import DEVICE_JOB
from accelerate.comm_hooks.collectives.message import Message, Shard
from accelerate.comm_hooks.collectives.plan import Region, in_batches, partition
from accelerate.comm_hooks.collectives.segment import Segment
from accelerate.comm_hooks.config.table import HOOKS
from accelerate.comm_hooks.features.quantization.fused import FusedTables
from accelerate.comm_hooks.features.quantization.kernels import triton_gpu
from accelerate.comm_hooks.features.quantization.kernels.triton_values import WINDOW


_ROOT = Path(__file__).resolve().parents[1]
_COMPILER = _ROOT / "tests/comm_hooks/scripts/compile_kernels.py"
_HOOKS, _HALVES, _SIDE = ("int8", "int4", "int2", "int1"), ("encode", "decode"), 256


def _shards(hook: str, shapes: list[tuple[int, ...]], ranks: int) -> list[Shard]:
    regions, size = [], 0
    for shape in shapes:
        regions.append(Region(Segment(size, shape), 0, math.prod(shape)))
        size += math.prod(shape)
    return partition(regions, HOOKS[hook].implementation()(), torch.float32, ranks)


def _table(shard: Shard, is_one_shard: bool = False) -> triton_gpu.Table:
    tables = Message([shard], is_one_shard=is_one_shard).tables
    assert isinstance(tables, FusedTables)
    return tables.table


def _count_lines(hook: str, half: str) -> Counter:
    """How often the interpreter runs each line for one tile, launched as in a job of 8M values."""
    shard, lines = _shards(hook, [(_SIDE, _SIDE)], 1)[0], Counter[str]()
    table, usual = _table(shard), _table(shard * (DEVICE_JOB // _SIDE**2))
    table.parts, table.encodings = usual.parts, usual.encodings
    flat, payloads = torch.randn(_SIDE**2), torch.zeros(1, Message([shard]).bytes, dtype=torch.uint8)

    def trace(frame: FrameType, event: str, _: object) -> object:
        name = Path(frame.f_code.co_filename).name
        lines[f"{name}:{frame.f_lineno}"] += event == "line"
        lines["programs"] += event == "call" and frame.f_code.co_name == f"{half}_kernel"
        return trace if name.startswith("triton_") else None

    sys.settrace(trace)  # type: ignore[arg-type]
    rows = table.on(flat.device)
    table.encode(flat, rows, payloads[0], 0) if half == "encode" else table.decode(flat, rows, payloads, 1.0)
    sys.settrace(None)
    return lines


def _loop_sizes(listing: str) -> dict[str, int]:
    """
    The instructions in each loop and in none of its inner ones, by the first line of its body. Of a loop that has been
    inlined several times, the largest copy counts. "programs" stands for all that is in no loop.
    """
    labels, loops, count, place = {}, [], 0, ("", 0)
    for line in listing.splitlines():
        if found := re.search(r'File ".*?([^/"]+)", line (\d+)', line):
            place = found[1], int(found[2])
        elif found := re.match(r"(\.L_x_\d+):", line):
            labels[found[1]] = count
        elif re.match(r"\s+/\*[0-9a-f]{4,}\*/", line):
            count += 1
            # The binary ends with a branch to itself.
            if (found := re.search(r"BRA\b.*`\((\S+)\)", line)) and labels.get(found[1], count) < count - 1:
                loops.append((labels[found[1]], count, place))
    owners = [(-1, "programs")] * count
    for number, (start, stop, (name, line_number)) in enumerate(sorted(loops, key=lambda loop: loop[0] - loop[1])):
        source = Path(triton_gpu.__file__).with_name(name).read_text().splitlines()
        assert source[line_number - 1].lstrip().startswith("while "), f"no loop at {name}:{line_number}"
        body = next(n for n, text in enumerate(source, 1) if n > line_number and not text.lstrip().startswith("#"))
        owners[start:stop] = [(number, f"{name}:{body}")] * (stop - start)
    return {loop: size for (_, loop), size in reversed(Counter(owners).most_common())}


def _instructions_a_value(binary: dict, lines: dict[str, int]) -> float:
    """An upper bound: it counts predicated instructions, and branches that are not taken."""
    command = [binary["nvdisasm"], "-c", "-g", binary["cubin"]]
    sizes = _loop_sizes(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    return sum(size * lines.get(loop, 0) for loop, size in sizes.items()) * binary["threads"] / _SIDE**2


def _owners_programs(ranks: int = 8) -> int:
    """The fewest programs with work to do in any launch of an owner, for a bucket of one layer of GPT-2."""
    layer = _shards("int4", [(768, 2304), (768, 768), (768, 3072), (3072, 768)], ranks)
    counts = []
    for shard in (shard for job in in_batches(layer, DEVICE_JOB, lambda entry: entry[1].size) for shard in job):
        table = _table(shard, is_one_shard=True)
        rows, columns, heights = table.array[:, [1, 2, 7]].T
        for shares in (-(-rows // heights), -(-rows * columns // WINDOW.value)):
            counts.append(int(shares.clip(max=table.parts).sum()))
    return min(counts)


def _window_fill(shape: tuple[int, int]) -> float:
    rows, columns, heights = _table(_shards("int4", [shape], 1)[0]).array[:, [1, 2, 7]].T
    windows = -(-rows // heights) * -(-columns // (WINDOW.value // heights))
    return math.prod(shape) / int(windows.sum()) / WINDOW.value


def measure_triton() -> dict:
    """`make benchmark` has installed the newest torch and its Triton beside this one."""
    interpreted = subprocess.check_output([sys.executable, __file__], env={**os.environ, "TRITON_INTERPRET": "1"})
    lines = json.loads(interpreted)
    binaries: dict[str, dict] = {}
    for python in (sys.executable, NEWEST_PYTHON):
        for architecture in ("80", "90"):
            cases = [f"{hook}:float32:{half}" for hook in _HOOKS for half in _HALVES]
            for case, binary in json.loads(subprocess.check_output([python, _COMPILER, architecture, *cases])).items():
                hook, _, half = case.split(":")
                row = {key: binary[key] for key in ("registers", "spilled_bytes", "fewest_neighbours")}
                row["instructions"] = _instructions_a_value(binary, lines[hook][half])
                binaries.setdefault(f"{binary['triton']} sm_{architecture}", {}).setdefault(hook, {})[half] = row
    fill = min(_window_fill((4096, 16)), _window_fill((16, 4096)))
    return {"binaries": binaries, "owners_programs": _owners_programs(), "lora_window_fill": fill}


if __name__ == "__main__":
    print(json.dumps({hook: {half: _count_lines(hook, half) for half in _HALVES} for hook in _HOOKS}))
