"""The examples of `attach`, each run twice so that the second run resumes."""

import sys
from importlib.util import find_spec

import pytest
import torch

from .commands import ROOT, run, torchrun
from .ranks import free_port


pytestmark = pytest.mark.slow


def steps_of_the_hook(saved):
    (entry,) = saved["models"]
    assert all(residual.any() for residual in entry["residuals"].values()) and len(entry["residuals"]) == 2
    return entry["steps"]


def ratio(output):
    return float(output.split("x fewer bytes")[0].split()[-1])


def test_the_plain_ddp_example_resumes(tmp_path):
    outputs = [run([*torchrun(), ROOT / "examples/plain_ddp.py", tmp_path, steps]) for steps in (5, 10)]
    # The second run has no warm-up.
    assert ratio(outputs[0]) < 3 < 8 < ratio(outputs[1])
    assert steps_of_the_hook(torch.load(tmp_path / "checkpoint.pt")["hook"]) == 10


def test_the_lightning_example_resumes(tmp_path):
    if not find_spec("lightning"):
        pytest.skip("needs lightning")
    command = [sys.executable, ROOT / "examples/lightning_callback.py", tmp_path]
    outputs = [run([*command, steps], {"MASTER_PORT": str(free_port())}) for steps in (5, 10)]
    assert ratio(outputs[0]) < 3 < 8 < ratio(outputs[1])
    assert steps_of_the_hook(torch.load(tmp_path / "last.ckpt")["callbacks"]["CommHook"]) == 10
