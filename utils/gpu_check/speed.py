"""Times each codec on GPT-2 and a LoRA model, beside a copy, the torch path and the cast of torch's FP16 hook."""

import math
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor

from accelerate.comm_hooks.codecs.base import Codec
from accelerate.comm_hooks.collectives.encoded import DEVICE_JOB
from accelerate.comm_hooks.collectives.message import Message
from accelerate.comm_hooks.collectives.plan import Region, in_batches, partition
from accelerate.comm_hooks.collectives.segment import Segment
from accelerate.comm_hooks.config.table import HOOKS
from accelerate.comm_hooks.features.quantization.kernels import describe_kernels
from accelerate.comm_hooks.runtime.clock import synchronize

from .kernels import payloads_for, torch_path


# Of encoding and decoding together, in copies.
_TARGETS = {"int8": None, "int4": 3, "int2": None, "int1": 5}
_RANKS = 8


def gpt2_shapes(width: int = 768, layers: int = 12) -> list[tuple[int, ...]]:
    """The parameters of GPT-2, in order. Another `width` scales every dimension."""
    layer: list[tuple[int, ...]] = []
    for inputs, outputs, normed in ((1, 3, True), (1, 1, False), (1, 4, True), (4, 1, False)):
        layer += [*[(width,)] * (2 * normed), (inputs * width, outputs * width), (outputs * width,)]
    return [(50257 * width // 768, width), (1024 * width // 768, width), *layer * layers, (width,), (width,)]


def _milliseconds(action: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median, after a first run that may compile."""
    times = []
    for _ in range(repeats + (device.type != "cpu")):
        synchronize(device)
        start = time.perf_counter()
        action()
        synchronize(device)
        times.append(1000 * (time.perf_counter() - start))
    return median(times[-repeats:])


def _encode(jobs: list[tuple[Message, Tensor]], flat: Tensor) -> None:
    for message, payloads in jobs:
        message.tables.encode(flat, payloads[0], 0)


def _decode(jobs: list[tuple[Message, Tensor]], flat: Tensor) -> None:
    for message, payloads in jobs:
        message.tables.decode(payloads, flat)


def _lora_shapes() -> list[tuple[int, ...]]:
    """Adapters of rank 16 on the seven linear layers of a 7B model's 32 blocks."""
    block = [(4096, 4096)] * 4 + [(4096, 11008), (4096, 11008), (11008, 4096)]
    return [shape for inputs, outputs in block * 32 for shape in ((16, inputs), (outputs, 16))]


def _owners_milliseconds(regions: list[Region], codec: Codec, flat: Tensor, repeats: int) -> float:
    """The first of eight ranks sums all senders' encodings of its shards, and encodes that."""
    shards, jobs = partition(regions, codec, flat.dtype, _RANKS), []
    for own, *_ in in_batches(shards, DEVICE_JOB, lambda entry: entry[1].size):
        message = Message([own], is_one_shard=True)
        jobs += [(message, payloads_for(message, _RANKS, flat.device))] * bool(own)
    _encode(jobs, flat)
    for _, payloads in jobs:
        payloads[1:] = payloads[0]
    return sum(_milliseconds(partial(half, jobs, flat), flat.device, repeats) for half in (_decode, _encode))


def _time_model(shapes: list[tuple[int, ...]], device: torch.device, repeats: int, has_targets: bool) -> dict:
    regions, size = [], 0
    for key, shape in enumerate(shapes):
        regions.append(Region(Segment(size, shape, key), 0, math.prod(shape)))
        size += math.prod(shape)
    flat, out = torch.randn(size, device=device), torch.empty(size, device=device)
    copy = _milliseconds(partial(out.copy_, flat), device, repeats)
    cast = _milliseconds(lambda: out.copy_(flat.half().div_(2)), device, repeats)
    found: dict = {"values": size, "copy_ms": copy, "fp16_hook_ms": cast}
    for hook, target in _TARGETS.items():
        shards = partition(regions, codec := HOOKS[hook].implementation()(), flat.dtype, 1)
        messages = [Message(batch) for batch in in_batches(shards, DEVICE_JOB, lambda entry: entry[1].size)]
        jobs = [(message, payloads_for(message, 1, device)) for message in messages]
        halves = partial(_encode, jobs, flat), partial(_decode, jobs, out)
        encode, decode = (_milliseconds(half, device, repeats) for half in halves)
        with torch_path():
            by_torch = sum(_milliseconds(half, device, 1) for half in halves)
        found[hook] = {"encode_ms": encode, "decode_ms": decode, "torch_path_ms": by_torch}
        found[hook].update(
            copies=(encode + decode) / copy, owner_ms=_owners_milliseconds(regions, codec, out, repeats)
        )
        if target and has_targets:
            found[hook].update(target=target, target_met=found[hook]["copies"] <= target)
    return found


def time_codecs(device_type: str) -> dict:
    device, on_gpu = torch.device(device_type), device_type == "cuda"
    gpt2, lora, repeats = (gpt2_shapes(), _lora_shapes(), 9) if on_gpu else ([(32, 32), (48,)], [(64, 16)], 1)
    times = {"gpt2": _time_model(gpt2, device, repeats, on_gpu), "lora": _time_model(lora, device, repeats, False)}
    return {"kernels": describe_kernels(device), **times}
