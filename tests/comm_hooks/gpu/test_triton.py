"""Triton's kernels compile, and give way if they cannot. The GPU check's rehearsal runs them in the interpreter."""

import json
import sys

import pytest
import torch

from accelerate.comm_hooks.features.quantization import kernels

from ..commands import SCRIPTS, run
from ..ranks import messages, on_new_ranks, on_ranks
from ..training import fields_for, prepared_mlp, train, weights_of


pytest.importorskip("triton")
# Between them: every format, type and kernel.
CASES = {
    80: [
        "int8:bfloat16:encode",
        "int4:float32:decode",
        "int2:float16:encode",
        "int1:float32:decode",
        "fp16:float32:encode",
    ],
    90: [
        "int8:float16:decode",
        "int4:float32:encode",
        "int2:bfloat16:decode",
        "int1:float32:encode",
        "fp16:float32:decode",
        "fp16:float32:find_peaks",
        "fp16:float32:scale",
        "fp16:float32:unscale",
    ],
}


@pytest.mark.parametrize("architecture", CASES)
@pytest.mark.slow
def test_the_kernels_compile_once_for_all_sizes_into_lean_and_coalesced_code(architecture, tmp_path):
    command = [sys.executable, SCRIPTS / "compile_kernels.py", architecture, *CASES[architecture]]
    lines = run(command, {"TRITON_CACHE_DIR": str(tmp_path)}).splitlines()
    (binaries,) = (json.loads(line) for line in lines if line.startswith("{"))
    assert list(binaries) == CASES[architecture]
    for case, binary in binaries.items():
        assert binary["registers"] <= 128 and binary["spilled_bytes"] == 0, case
        assert binary["fewest_neighbours"] >= 16, f"{case} is not coalesced"
        assert "encode" in case or not binary["rounds_otherwise"], f"{case} would decode to other bits"


def train_as_if_triton_could_run(fault):
    """Without its interpreter, Triton cannot launch on a CPU."""
    kernels.use_triton_on_cpus(fault is not None)
    if fault == "missing":
        sys.modules["triton"] = None
    with messages() as said:
        accelerator, model, optimizer = prepared_mlp(fields_for("int4"))
        train(accelerator, model, optimizer, range(2))
    return weights_of(model), said


@pytest.mark.parametrize("fault", ["missing", "broken"])
def test_without_a_working_triton_one_line_says_so_and_training_goes_on(fault):
    (code, (weights, said)), _ = on_new_ranks(train_as_if_triton_could_run, fault)
    assert code == 0 and [line.startswith("Triton is missing or cannot compile") for line in said] == [True, False]
    assert "Triton" not in said[1] and torch.equal(weights, on_ranks(train_as_if_triton_could_run, None)[0][0])
