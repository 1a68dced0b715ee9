"""The programs that try every hook, or several features at once."""

import ast

import pytest

from accelerate import comm_hooks
from accelerate.test_utils.scripts import check_comm_hooks

from .commands import ACCELERATE, HARDWARE, HAS_GPUS, ROOT, both_passed, launch, run
from .ranks import on_new_ranks


pytestmark = pytest.mark.slow


@pytest.mark.skipif(not HAS_GPUS, reason="on CPUs, the rehearsal of the GPU check runs it")
def test_every_hook_under_accelerate_launch():
    output = run(launch(*HARDWARE, "-m", check_comm_hooks.__name__))
    assert both_passed(output) and "passed on cuda" in output


def test_the_cluster_check_passes_for_the_kinds_of_hook_that_the_rehearsal_leaves_out():
    assert on_new_ranks(check_comm_hooks.main, ["--hooks", "no", "fp16", "batched_power_sgd"]) == [(0, None)] * 2


def test_the_demo(tmp_path):
    (tmp_path / "my text.txt").write_text("The same few words, over and over. " * 100)
    demo = ["--config_file", ROOT / "examples/demo.yaml", ROOT / "examples/demo.py"]
    output = run([*ACCELERATE, "launch", *demo, "--steps", 20, "--text", tmp_path / "my text.txt"])
    last, first = (float(word) for word in output.split("Held-out loss: ")[1].split(".\n")[0].split()[::6])
    assert "Training on 2 ranks: 100%" in output and last < first / 2 and "7.2x fewer" in output


def test_the_examples_use_only_public_names():
    """A user's copy of an example must outlast any move of our modules."""
    trees = [ast.parse(file.read_text()) for file in (ROOT / "examples").glob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = {
        f"{node.module}.{name.name}" for node in nodes if isinstance(node, ast.ImportFrom) for name in node.names
    }
    imported |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    ours = {name for name in imported if name.startswith("accelerate.")}
    public = {f"accelerate.comm_hooks.{name}" for name in comm_hooks.__all__}
    assert ours & public and not [
        n for n in ours - public if n.rpartition(".")[0] not in ("accelerate", "accelerate.utils")
    ]
