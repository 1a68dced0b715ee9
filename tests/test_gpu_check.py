import json
import os
import shutil
import sys
from importlib.util import find_spec

import pytest
import torch
from comm_hooks.commands import ROOT, run
from comm_hooks.training import ALL_HOOKS
from gpu_check.__main__ import MOST_COLLECTIVES
from gpu_check.processes import run_step

from accelerate.utils import is_torch_version
from fork import gpu_bundle
from fork.base import Base


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bundle(wheel, tmp_path_factory):
    """As `make gpu-check` writes it, from the wheel that the other tests have built."""
    folder = tmp_path_factory.mktemp("moved") / "gpu check"
    gpu_bundle.write_gpu_check(Base.pinned(), folder, wheel)
    return folder


def start(bundle, *flags, succeeds):
    # numba would compile anew for the unpacked wheel, and a GPU does not use it.
    variables = {"PYTHON": sys.executable, "NUMBA_DISABLE_JIT": "1"}
    output = run([bundle / "run", *flags], variables, succeeds, cwd=bundle.parent, deadline=600)
    return output, json.loads((bundle.parent / "gpu-check.json").read_text())


def test_the_rehearsal_takes_every_step_and_says_that_it_is_one(bundle):
    output, report = start(bundle, "--rehearse", succeeds=True)
    machine, kernels, speed, pair, capture, two_by_two, training, fsdp2, hsdp, three = steps = report["steps"].values()
    clusters = pair, three, two_by_two
    assert 2000 < sum(step["collectives"] for step in steps) <= MOST_COLLECTIVES
    assert "int4" in capture["hooks"] and not capture["captured"]
    assert report["rehearsal"] and report["passed"] and "has used no GPU" in output
    assert not machine["installed_in"].startswith(str(ROOT))
    assert ("Triton" in kernels["kernels"]) == (find_spec("triton") is not None)
    assert min(kernels["share_encoded_as_the_reference_does"].values()) > 0.9
    assert [(step["backend"], step["ranks"]) for step in clusters] == [("gloo", 2), ("gloo", 3), ("gloo", 4)]
    assert all(set(step["hooks"]) <= set(ALL_HOOKS) for step in clusters)
    assert fsdp2["hooks"] == ["int4"] * is_torch_version(">=", "2.9")
    assert hsdp["hooks"] == ["int4"] * is_torch_version(">=", "2.16")
    assert training["held_out_loss"]["int4"] < training["held_out_loss"]["untrained"]
    assert training["backward"]["int4"]["operators"] > 0 and "target_met" not in speed["gpt2"]["int4"]
    assert speed["gpt2"]["int4"]["owner_ms"] > 0 and speed["lora"]["int4"]["encode_ms"] > 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_the_check_fails_and_names_the_rehearsal(bundle):
    output, report = start(bundle, succeeds=False)
    assert "finds no GPU" in output and "--rehearse" in output and not (report["passed"] or report["rehearsal"])


def test_a_step_that_hangs_is_ended_and_reported(monkeypatch, tmp_path):
    shutil.copytree(ROOT / "utils/gpu_check", tmp_path / "gpu_check")
    (tmp_path / "gpu_check/worker.py").write_text("import time; print('stuck', flush=True); time.sleep(600)")
    monkeypatch.setitem(os.environ, "PYTHONPATH", str(tmp_path))
    outcome = run_step("greet", [], [{}], seconds=1)
    assert not outcome["passed"] and "out of time" in outcome["error"]
