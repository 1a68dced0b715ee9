"""
Compiles Triton's kernels without a GPU, by the route that a launch takes, and prints what each binary is like as JSON.

The arguments are an architecture, such as 90, and then cases such as int4:float32:encode.
"""

import json
import math
import re
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from accelerate.comm_hooks.collectives.message import Message
from accelerate.comm_hooks.collectives.plan import Region, partition
from accelerate.comm_hooks.collectives.segment import Segment
from accelerate.comm_hooks.config.table import HOOKS
from accelerate.comm_hooks.features.quantization.kernels import triton_gpu, triton_scaling


def launch(hook, dtype, half, rows, senders):
    codec = HOOKS[hook].implementation()()
    shards = partition([Region(Segment(0, (rows, 300)), 0, rows * 300)], codec, dtype, 1)
    message = Message(shards, is_one_shard=senders == 2)
    flat, payloads = (
        torch.empty(rows * 301, dtype=dtype)[rows:],
        torch.empty(senders, message.bytes, dtype=torch.uint8),
    )
    table = message.tables.table
    if half == "encode":
        table.encode(flat, table.on(flat.device), payloads[-1], codec.salt(senders - 1))
    elif half == "decode":
        table.decode(flat, table.on(flat.device), payloads, 1 / senders)
    else:
        table, peaks = triton_scaling.ScalingTable([Segment(0, (rows, 300))]), torch.zeros(1)
        packed = torch.empty(rows * 301, dtype=torch.float16)[rows:]
        more = {"find_peaks": (), "scale": (packed, senders), "unscale": (packed,)}[half]
        getattr(table, half)(flat, table.on(flat.device), peaks, *more)


def neighbours_in_a_warp(ttgir):
    """For each load and store of 512 values or more, the threads of a warp along its last, contiguous axis."""
    layouts = dict(re.findall(r"^(#\w+) = (.*)$", ttgir, re.MULTILINE))
    for shape, name in re.findall(r"tt\.(?:load|store) .* : tensor<([\dx]+)x!tt\.ptr<\w+>, (#[\w.]+)", ttgir):
        sides = [int(side) for side in shape.split("x")]
        if math.prod(sides) >= 512:
            threads = json.loads(re.search(r"threadsPerWarp = (\[.*?\])", layouts[name])[1])
            order = json.loads(re.search(r"order = (\[.*?\])", layouts[name])[1])
            yield threads[-1] if order[0] == len(sides) - 1 else 1


def describe(compiled):
    cubin = next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin], text=True)
    return {
        "triton": triton.__version__,
        "nvdisasm": triton.knobs.nvidia.nvdisasm.path,
        "cubin": cubin,
        "threads": 32 * compiled.metadata.num_warps,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "fewest_neighbours": min(neighbours_in_a_warp(compiled.asm["ttgir"])),
        "rounds_otherwise": bool(re.search(r"\b(fma|mad)\S*\.f32|(mul|add)\S*\.ftz", compiled.asm["ptx"])),
    }


architecture, *cases = sys.argv[1:]
target = GPUTarget("cuda", int(architecture), 32)
driver = SimpleNamespace(
    get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
)
triton.runtime.driver.set_active(driver)
kernels, found = {"encode": triton_gpu.encode_kernel, "decode": triton_gpu.decode_kernel}, {}
kernels |= {"find_peaks": triton_scaling.peaks_kernel} | dict.fromkeys(
    ["scale", "unscale"], triton_scaling.scale_kernel
)
for kernel in set(kernels.values()):
    kernel.run = partial(lambda run, *args, warmup, **keywords: run(*args, warmup=True, **keywords), kernel.run)
for case in cases:
    hook, dtype, half = case.split(":")
    compiled = kernels[half].device_caches[0][0]
    compiled.clear()
    for rows, senders in ((16, 1), (37, 2), (20000, 16)):
        launch(hook, getattr(torch, dtype), half, rows, senders)
    assert len(compiled) == 1, f"another size has compiled {case} anew"
    assert f".target sm_{architecture}" in next(iter(compiled.values())).asm["ptx"]
    found[case] = describe(*compiled.values())
print(json.dumps(found))
