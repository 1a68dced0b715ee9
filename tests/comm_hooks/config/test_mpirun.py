"""`--mpirun_hostfile` gives every machine the launcher's settings."""

import json
import os
import re
import shlex
import shutil
import sys

import pytest

from accelerate.utils import prepare_simple_launcher_cmd_env

from ..commands import launch, run, validated


FLAGS = ["--cpu", "--num_processes=2", "--num_machines=2", "--main_process_ip=127.0.0.1", "--ddp_comm_hook=fp16"]
AWKWARD = """{"a b": ["$HOME", "`true`", "x;y=z", "it's", "\\\\"]}"""
NEEDED = {"ACCELERATE_DDP_COMM_HOOK", "ACCELERATE_DDP_SOURCES", "ACCELERATE_USE_CPU", "MASTER_ADDR", "MASTER_PORT"}


@pytest.fixture
def command_for(monkeypatch):
    """Gives the command and the environment for an mpirun that reports a version."""
    monkeypatch.setenv("ACCELERATE_DDP_NODE", "first")
    monkeypatch.setenv("UNRELATED", "1")

    def command_for(version):
        monkeypatch.setattr("accelerate.utils.launch.which", lambda name: name)
        arguments = validated(*FLAGS, "--main_process_port=1234", "--mpirun_hostfile=hosts", "train.py", "-x")[0]
        monkeypatch.setattr("subprocess.check_output", lambda command: version)
        return prepare_simple_launcher_cmd_env(arguments)

    return command_for


def exported_by(command):
    return {name for flag, name in zip(command, command[1:]) if flag == "-x"}


def test_open_mpi_is_told_the_names_of_the_variables(command_for):
    command, environment = command_for(b"mpirun (Open MPI) 4.1.4")
    assert NEEDED <= exported_by(command) <= set(environment) - {"ACCELERATE_DDP_NODE", "UNRELATED"}
    assert command[0] == "mpirun" and command[-3:] == [sys.executable, "train.py", "-x"]


def test_open_mpi_keeps_a_list_that_the_user_gave(command_for, monkeypatch):
    monkeypatch.setenv("OMPI_MCA_mca_base_env_list", "UNRELATED;OTHER=2")
    command, environment = command_for(b"mpirun (Open MPI) 4.1.4")
    assert {*NEEDED, "UNRELATED", "OTHER=2"} <= exported_by(command)
    assert "OMPI_MCA_mca_base_env_list" not in environment


@pytest.mark.parametrize("version", [b"Intel(R) MPI Library for Linux* OS", b"HYDRA build details:"])
def test_an_mpirun_that_copies_every_variable_does_not_get_the_machines_name(command_for, version, caplog):
    command, environment = command_for(version)
    assert not exported_by(command) and NEEDED <= set(environment)
    assert "ACCELERATE_DDP_NODE" not in environment and "ACCELERATE_DDP_NODE is ignored" in caplog.text


SCRIPT = """
import json, os, sys, time
import accelerate, torch

size = accelerate.PartialState().num_processes
accelerator = accelerate.Accelerator()
model = accelerator.prepare(torch.nn.Linear(1, 1))
accelerator.backward(model(torch.tensor([0.1 + 0.2 * accelerator.process_index])).sum())
with open(os.path.join(sys.argv[1], f"{accelerator.process_index}.json"), "w") as file:
    variables = {name: value for name, value in os.environ.items() if name.startswith("ACCELERATE_")}
    json.dump([size, model.module.weight.grad.item(), os.environ.get("MACHINE"), variables], file)
accelerator.end_training()
# gloo's threads abort the process if they free their last tensors while Python shuts down.
time.sleep(0.2)
"""
# Stands in for ssh: it runs the command here, with only what a login on the second machine would set.
AGENT = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
shift
exec env -i MACHINE=second {login} sh -c "$*"
"""


@pytest.mark.skipif(shutil.which("mpirun") is None, reason="needs mpirun")
@pytest.mark.slow
def test_a_machine_that_inherits_nothing_joins_with_the_same_hook(tmp_path):
    if (version := re.search(r"\(Open MPI\) (\d+)", run(["mpirun", "--version"]))) and int(version[1]) > 4:
        pytest.skip("the daemons of Open MPI 5 do not use loopback")
    login = {name: os.environ.get(name, "") for name in ("PATH", "PYTHONPATH", "HOME", "GLOO_SOCKET_IFNAME")}
    # On one host, the two machines' daemons would share their session folder.
    login["TMPDIR"] = tmp_path
    agent, hosts, script = tmp_path / "agent", tmp_path / "hosts", tmp_path / "train.py"
    agent.write_text(AGENT.format(login=shlex.join(f"{name}={value}" for name, value in login.items())))
    agent.chmod(0o700)
    hosts.write_text("127.0.0.1\n127.0.0.2\n")
    script.write_text(SCRIPT)
    loopback = os.environ["GLOO_SOCKET_IFNAME"]
    variables = {
        **{"ACCELERATE_DDP_NODE": "first", "ACCELERATE_AWKWARD": AWKWARD, "CUDA_VISIBLE_DEVICES": ""},
        **{"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"},
        # A line each for Open MPI, for MPICH and MVAPICH, and for Intel MPI.
        **{"OMPI_MCA_plm_rsh_agent": str(agent), "OMPI_MCA_oob_tcp_if_include": loopback},
        **{"HYDRA_LAUNCHER_EXEC": str(agent), "HYDRA_IFACE": loopback},
        **{"I_MPI_HYDRA_BOOTSTRAP_EXEC": str(agent), "I_MPI_HYDRA_IFACE": loopback},
    }
    run(launch(*FLAGS, "--mpirun_hostfile", hosts, script, tmp_path), variables)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    first[3].pop("ACCELERATE_DDP_NODE", None)
    size, gradient, machine, received = second
    assert (size, machine) == (2, "second") and (first[1], first[3]) == (gradient, received)
    assert received["ACCELERATE_AWKWARD"] == AWKWARD
    assert 1e-6 < abs(gradient - 0.2) < 1e-3, "the average of 0.1 and 0.3 was not rounded to fp16"
