"""`accelerate launch --cpu` with several processes."""

import sys

import pytest

from accelerate.commands.launch_cpu import needs_cpu_processes

from ..commands import launch, run, validated


def test_a_bare_partial_state_joins_the_cpu_ranks():
    script = "import accelerate; s = accelerate.PartialState(); print(f'<{s.process_index} of {s.num_processes}>')"
    output = run(launch("--cpu", "--num_processes", 2, "--no_python", sys.executable, "-c", script))
    assert "<0 of 2>" in output and "<1 of 2>" in output


@pytest.mark.parametrize(
    "flags, variable, expected",
    [
        ([], None, True),
        ([], "RANK", False),
        ([], "OMPI_COMM_WORLD_RANK", False),
        (["--mpirun_hostfile=h"], None, False),
    ],
)
def test_torchrun_starts_cpu_ranks_unless_another_launcher_does(flags, variable, expected, monkeypatch):
    monkeypatch.setenv(variable or "UNRELATED", "0")
    assert needs_cpu_processes(*validated("--cpu", "--num_processes=2", *flags, "train.py")[:2]) is expected
