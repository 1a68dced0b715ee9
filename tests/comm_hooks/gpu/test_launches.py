"""
Counts the device operations that our code starts in a step, on the path of CUDA and Triton.

Eight ranks of GPT-2 do not fit a test. So each dimension is a 16th, and buckets, jobs and chunks are a 256th: that
keeps the number of tensors, buckets and jobs. A kernel for a list counts once for every 64 tensors.
"""

from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

from accelerate.comm_hooks.codecs import tiles
from accelerate.comm_hooks.collectives import encoded
from accelerate.comm_hooks.features.sharded_optimizer import stepping
from accelerate.comm_hooks.runtime import batched

from ..ranks import on_ranks
from ..training import Dictated, accelerator_for, exchange, fields_for, flat, noise, relative_error


pytest.importorskip("numba")
pytest.importorskip("triton")
from accelerate.comm_hooks.features.quantization.kernels import triton_gpu  # noqa: E402

from .simulation import SimulatedGPU  # noqa: E402


WIDTH, SHRINKAGE = 48, 256
LAYER = [(1,), (1,), (1, 3), (3,), (1, 1), (1,), (1,), (1,), (1, 4), (4,), (4, 1), (1,)]
GPT2 = [(50257 // 16, WIDTH), (1024 // 16, WIDTH), *(tuple(WIDTH * n for n in each) for each in LAYER * 12)]
GPT2 += [(WIDTH,), (WIDTH,)]
# Rank-16 adapters on the seven linear layers of 32 blocks: 40M values, in 448 tensors of four shapes.
BLOCK = [(256, 256)] * 4 + [(256, 688), (256, 688), (688, 256)]
LORA = [shape for inputs, outputs in BLOCK * 32 for shape in ((16, inputs // 16), (outputs // 16, 16))]
RANK_4 = "start_powerSGD_iter=0,matrix_approximation_rank=4,min_compression_rate=1"
POWER_SGD = {"comm_hook": "power_sgd", "comm_state_option": RANK_4}


class Chain(Dictated):
    def forward(self):
        return sum(weight.sum() for weight in self.weights)


def launches_in_a_step(shapes, fields, dtype=torch.float32):
    """The third step, which samples no error. By then DDP has rebuilt its buckets."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(encoded, "DEVICE_JOB", encoded.DEVICE_JOB // SHRINKAGE))
        stack.enter_context(patch.object(stepping, "_CPU_CHUNK_BYTES", batched._DEVICE_CHUNK_BYTES // SHRINKAGE))
        stack.enter_context(patch.object(tiles, "_SIDE", 64))
        stack.enter_context(patch.object(triton_gpu, "MANY_TILES", triton_gpu.MANY_TILES // 16))
        gpu = stack.enter_context(SimulatedGPU().running())
        accelerator = accelerator_for({**fields, "bucket_cap_mb": 25 / SHRINKAGE})
        model = Chain([torch.zeros(shape, dtype=dtype) for shape in shapes])
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), foreach=True))
        for _ in range(3):
            # After the forward pass, in which the watchdog hashes the weights of steps 1, 2, 4, 8 and so on.
            loss = model()
            gpu.launches.clear()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert not gpu.races
    return gpu.launches


@pytest.mark.parametrize(
    "shapes, fields, size, most",
    [
        # The INT hooks differ only in their kernel's constants. `int1` also returns its averages in another format.
        pytest.param(GPT2, {"comm_hook": "int1"}, 8, 150, id="gpt2-int1"),
        pytest.param(GPT2, {"comm_hook": "fp16"}, 8, 90, id="gpt2-fp16"),
        pytest.param(GPT2, {"shard_gradients": True}, 8, 300, id="gpt2-sharded"),
        pytest.param(LORA, {"shard_gradients": True}, 8, 300, id="lora-sharded"),
        pytest.param(LORA, POWER_SGD, 2, 1000, id="lora-power_sgd"),
    ],
)
@pytest.mark.slow
def test_a_step_takes_few_launches(shapes, fields, size, most):
    launches = max(on_ranks(launches_in_a_step, shapes, fields, size=size), key=lambda counts: counts.total())
    assert 20 < launches.total() <= most, launches


@pytest.mark.parametrize("hook", ["int4", "fp16"])
def test_more_ranks_and_more_tensors_take_no_more_launches(hook):
    whole, cut = [(WIDTH * 4, WIDTH)] * 8, [(WIDTH, WIDTH)] * 32
    counts = [
        on_ranks(launches_in_a_step, shapes, {"comm_hook": hook}, size=size)[0].total()
        for shapes, size in ((whole, 3), (whole, 8), (cut, 8))
    ]
    assert counts[0] == counts[1] >= counts[2]


def test_sharded_gradients_of_16_bits_are_scaled_in_as_few_launches_as_those_of_32():
    shapes, fields = [(WIDTH, WIDTH)] * 32, {"shard_gradients": True}
    wide, narrow = (
        on_ranks(launches_in_a_step, shapes, fields, dtype)[0] for dtype in (torch.float32, torch.bfloat16)
    )
    assert 0 < narrow["_foreach_mul_"] <= wide["_foreach_mul_"]


def power_sgd_results(on_gpu, fields):
    """Equal shapes are batched on a device. One gradient has rank 1, one is zero, and one is unused."""
    shapes, results = [(40, 30)] * 6 + [(30,)], []
    with SimulatedGPU().running() if on_gpu else ExitStack():
        model = Dictated([nn.Parameter(torch.zeros(shape)) for shape in shapes])
        model = accelerator_for({**fields, "find_unused_parameters": True, "bucket_cap_mb": 25}).prepare(model)
        for step in range(4):
            gradients = [noise(shape, step, index, dist.get_rank()) for index, shape in enumerate(shapes)]
            gradients[0] = torch.ones(40, 30)
            gradients[1:3] = [gradients[1] * 0, None] if step == 2 else gradients[1:3]
            results.append(flat(exchange(model, gradients)))
    return torch.stack(results)


@pytest.mark.parametrize("wrapper", ["no", "fp16"])
def test_power_sgd_in_batches_gives_what_it_does_one_by_one(wrapper):
    fields = fields_for("power_sgd", options={"matrix_approximation_rank": 3}, comm_wrapper=wrapper)
    results = [on_ranks(power_sgd_results, on_gpu, fields)[0] for on_gpu in (True, False)]
    # The factors' signs may differ, which later steps feel through the trace of noise in their starts.
    assert relative_error(*results) < 2e-3
    assert wrapper != "no" or relative_error(results[0][0], results[1][0]) < 1e-5
