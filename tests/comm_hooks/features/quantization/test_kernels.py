"""The fused kernels are optional, and work wherever the package is installed."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from ...commands import run
from ...ranks import FUSED, on_new_ranks
from ...training import fields_for, the_same_everywhere
from .traits import CODECS
from .without_numba import train_without_numba_on


numba_cpu = pytest.importorskip(FUSED)


@pytest.mark.parametrize("size, lacking", [(2, 0), (3, 1)])
def test_ranks_with_and_without_numba_stay_identical_and_the_line_says_which_runs(size, lacking):
    outcomes = on_new_ranks(train_without_numba_on, lacking, list(map(fields_for, CODECS)), size=size)
    assert [code for code, _ in outcomes] == [0] * size, outcomes
    the_same_everywhere([weights for _, (weights, _) in outcomes])
    line = outcomes[0][1][1][0]
    assert ("torch operations" in line and "accelerate[kernels]" in line) == (lacking == 0)
    assert ("numba's fused kernels" in line) == (lacking != 0)


def test_the_kernels_release_the_gil():
    assert numba_cpu._encode.targetoptions["nogil"] and numba_cpu._decode.targetoptions["nogil"]


LOAD = f"""
import sys, accelerate
assert not {{"numba", "llvmlite"}} & set(sys.modules)
from {FUSED} import _decode, _encode
print(accelerate.__file__, "cache hits:", [len(kernel.stats.cache_hits) for kernel in (_encode, _decode)])
"""


def test_a_second_process_loads_the_cache_and_importing_accelerate_loads_no_numba():
    assert "cache hits: [1, 1]" in run([sys.executable, "-c", LOAD])


@pytest.mark.slow
def test_the_kernels_work_where_no_cache_can_be_written(tmp_path):
    """Root ignores permissions, so files stand where numba would make its folders."""
    package = Path(sys.modules["accelerate"].__file__).parent
    copy = shutil.copytree(package, tmp_path / "accelerate", ignore=shutil.ignore_patterns("__pycache__"))
    tmp_path.joinpath(*FUSED.split(".")).with_name("__pycache__").touch()
    variables = {"PYTHONPATH": str(tmp_path), "HOME": os.devnull, "XDG_CACHE_HOME": os.devnull, "NUMBA_CACHE_DIR": ""}
    # Only to compile sooner.
    variables["NUMBA_OPT"] = "0"
    assert f"{copy / '__init__.py'} cache hits: [0, 0]" in run([sys.executable, "-c", LOAD], variables)
    assert not list(tmp_path.rglob("*.nbi"))
