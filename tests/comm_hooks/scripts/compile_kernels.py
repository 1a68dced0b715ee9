"""Compiles the Triton kernels for the GPU architecture `sys.argv[1]`, by the route that a launch takes."""

import re
import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from accelerate.comm_hooks.collectives.message import Message
from accelerate.comm_hooks.collectives.plan import Region, for_averages, partition
from accelerate.comm_hooks.collectives.segment import Segment
from accelerate.comm_hooks.config.table import HOOKS
from accelerate.comm_hooks.features.quantization.kernels import triton_gpu


def compile_launch(hook, dtype, halves, rows, senders):
    codec = HOOKS[hook].load()()
    shards = partition([Region(Segment(0, (rows, 300)), 0, rows * 300)], codec, dtype, 1)
    out, back = Message(shards), Message(for_averages(shards, codec))
    flat = torch.empty(rows * 301, dtype=dtype)[rows:]
    incoming = (out.tables._fused, out.empty(senders, flat.device), 1 / senders)
    outgoing = (back.tables._fused, back.empty(2, flat.device)[1], codec.salt(senders - 1))
    triton_gpu.launch(flat, incoming if "decode" in halves else None, outgoing if "encode" in halves else None)


architecture, *cases = sys.argv[1:]
target = GPUTarget("cuda", int(architecture), 32)
driver = SimpleNamespace(
    get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
)
triton.runtime.driver.set_active(driver)
kernel = triton_gpu.exchange_kernel
kernel.run = partial(lambda run, *args, warmup, **keywords: run(*args, warmup=True, **keywords), kernel.run)
compiled = kernel.device_caches[0][0]
for count, case in enumerate(cases, start=1):
    hook, dtype, halves = case.split(":")
    for rows, senders in ((16, 1), (37, 2), (1025, 16)):
        compile_launch(hook, getattr(torch, dtype), halves, rows, senders)
    assert len(compiled) == count, f"another size has compiled {case} anew"
    code = list(compiled.values())[-1].asm
    assert code["cubin"] and f".target sm_{architecture}" in code["ptx"]
    assert not re.search(r"\b(fma|mad)\S*\.f32|(mul|add)\S*\.ftz", code["ptx"]), f"{case} would decode to other bits"
    print(f"Compiled {case}")
