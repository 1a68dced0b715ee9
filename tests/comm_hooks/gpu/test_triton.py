"""Triton's kernels compile, and give way if they cannot. The GPU check's rehearsal runs them in the interpreter."""

import sys

import pytest
import torch

from accelerate.comm_hooks.features.quantization import kernels

from ..commands import SCRIPTS, run
from ..ranks import messages, on_new_ranks, on_ranks
from ..training import fields_for, prepared_mlp, train, weights_of


pytest.importorskip("triton")
BOTH = "decode+encode"
# Between them: every format, type and kind of launch.
CASES = {
    80: [f"int8:bfloat16:{BOTH}", "int4:float32:encode", "int2:float16:decode", "int1:float32:decode"],
    90: ["int8:float16:decode", f"int4:float32:{BOTH}", f"int1:bfloat16:{BOTH}", f"fp16:float32:{BOTH}"],
}


@pytest.mark.parametrize("architecture", CASES)
def test_the_kernels_compile_once_for_all_sizes_and_without_fused_multiply_add(architecture, tmp_path):
    command = [sys.executable, SCRIPTS / "compile_kernels.py", architecture, *CASES[architecture]]
    assert run(command, {"TRITON_CACHE_DIR": str(tmp_path)}).count("Compiled") == len(CASES[architecture])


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
