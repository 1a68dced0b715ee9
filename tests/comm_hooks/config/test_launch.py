"""Flags, config files and variables, through the real launchers."""

import json
import os
import sys
from contextlib import suppress

import pytest

from accelerate import DistributedDataParallelKwargs
from accelerate.comm_hooks.config.settings import Settings
from accelerate.commands import accelerate_cli
from accelerate.commands import launch as launch_module
from accelerate.commands.launch_ddp import launch_layers
from accelerate.utils import clear_environment, prepare_multi_gpu_env, prepare_simple_launcher_cmd_env

from ..commands import (
    ACCELERATE,
    HARDWARE,
    HAS_GPUS,
    SCRIPTS,
    both_passed,
    finish,
    launch,
    launch_arguments,
    run,
    start,
    validated,
)
from ..ranks import free_port
from .setups import config_file


CHECK = ["-m", "accelerate.test_utils.scripts.check_launched_settings"]
ON_CPUS = {} if HAS_GPUS else {"ACCELERATE_USE_CPU": "true"}
TYPED = """ddp_config:
  ddp_comm_hook: " Power-SGD"
  ddp_comm_wrapper: off
  ddp_bucket_cap_mb: "3"
  ddp_comm_state_option:
    matrix_approximation_rank: "3"
    start_powerSGD_iter: 2
    orthogonalization_epsilon: 1e-8
    warm_start: "True"
"""
OPTIONS = {
    "matrix_approximation_rank": 3,
    "start_powerSGD_iter": 2,
    "orthogonalization_epsilon": 1e-8,
    "warm_start": True,
}


def test_variables_under_notebook_launcher():
    variables = {**ON_CPUS, "ACCELERATE_DDP_COMM_HOOK": "FP16"}
    output = run([sys.executable, SCRIPTS / "in_notebook.py", free_port()], variables)
    assert both_passed(output)


def test_a_hook_with_fewer_processes_than_machines_is_refused(monkeypatch):
    flags = ["--cpu", "--num_machines", "2", "--num_processes", "1"]
    with pytest.raises(ValueError, match=r"total over all machines, so it must be at least `num_machines` \(2\)"):
        validated(*flags, "--ddp_comm_hook", "fp16", "train.py")
    assert validated(*flags, "train.py")[0].num_processes == 1
    monkeypatch.setenv("RANK", "0")
    assert validated(*flags, "--ddp_comm_hook", "fp16", "train.py")[0].num_processes == 1


def test_a_flag_drops_the_options_of_the_hook_that_it_overrides():
    variables = {
        "ACCELERATE_DDP_COMM_HOOK": "power_sgd",
        "ACCELERATE_DDP_COMM_STATE_OPTION": "matrix_approximation_rank=2",
    }
    output = run(launch(*HARDWARE, "--ddp_comm_hook", "fp16", *CHECK, "--expect", "fp16"), variables)
    assert both_passed(output) and "no effect" not in output


def test_a_typed_file_on_two_machines(tmp_path):
    flags = ["--config_file", config_file(tmp_path, TYPED), "--num_machines", 2, "--main_process_ip", "127.0.0.1"]
    flags = [*ACCELERATE, "launch", "--main_process_port", free_port(), *flags]
    script = [*CHECK, "--expect", "power_sgd", "--options", json.dumps(OPTIONS)]
    machines = [start([*flags, "--machine_rank", rank, *script]) for rank in (0, 1)]
    first, second = map(finish, machines)
    assert "Rank 0 of 2 passed" in first and "Rank 1 of 2 passed" in second


def settings_on_a_rank(prepare, *flags):
    environment = prepare(validated(*flags, "train.py")[0])
    with clear_environment():
        os.environ.update(environment)
        return DistributedDataParallelKwargs().comm_settings()


@pytest.mark.parametrize("prepare", [prepare_multi_gpu_env, lambda args: prepare_simple_launcher_cmd_env(args)[1]])
def test_precedence(prepare, tmp_path, monkeypatch):
    def settings(*flags):
        found = settings_on_a_rank(
            prepare, "--config_file", config_file(tmp_path, TYPED), "--main_process_port=0", *flags
        )
        return found.hook, found.source, found.options, found.bucket_cap_mb

    assert settings() == ("power_sgd", "the config file", OPTIONS, 3)
    assert settings("--ddp_comm_state_option", "random_seed=1") == (
        "power_sgd",
        "the config file",
        {"random_seed": 1},
        3,
    )
    monkeypatch.setenv("ACCELERATE_DDP_COMM_HOOK", "fp16")
    assert settings() == ("fp16", "the environment", {}, 3)
    assert settings("--ddp-comm-hook", "no", "--ddp_bucket_cap_mb", "8") == ("no", "a launch flag", {}, 8)


@pytest.mark.parametrize("text", ["", "ddp_config:\n", "ddp_config: {}\n", "ddp_config:\n  ddp_comm_hook:\n"])
def test_nothing_set_exports_nothing(text, tmp_path):
    args = validated("--config_file", config_file(tmp_path, text), "train.py")[0]
    assert not [name for name in prepare_simple_launcher_cmd_env(args)[1] if name.startswith("ACCELERATE_DDP")]


@pytest.mark.parametrize(
    "text, flags, words",
    [
        ("ddp_config:\n  ddp_com_hook: bf16\n", [], "Did you mean `ddp_comm_hook`"),
        ("ddp_comm_hook: bf16\n", [], "indented under `ddp_config:`"),
        ("dpp_config:\n  ddp_comm_hook: bf16\n", [], "Did you mean `ddp_config`"),
        ("ddp_config: bf16\n", [], "indented keys"),
        ("ddp_config:\n  ddp_comm_hook: bf16\n  ddp_comm_hook: fp16\n", [], "twice"),
        ("", ["--ddp_comm_hook", "powersdg"], "Did you mean `power_sgd`.*--ddp_comm_hook"),
        ("", ["--ddp_comm_state_option", "matrix_approximation_rank=0"], "at least 1"),
    ],
)
def test_the_launcher_refuses_before_it_starts_anything(text, flags, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        validated("--config_file", config_file(tmp_path, text), *flags, "train.py")


def test_cpu_says_that_it_skips_a_default_files_hook(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(launch_module, "default_config_file", config_file(tmp_path, TYPED))
    validated("--cpu", "train.py")
    assert "skips the default config file" in caplog.text


def test_help_update_and_env_know_the_section(tmp_path, monkeypatch, capsys):
    def printed_by(*words):
        monkeypatch.setattr(sys, "argv", ["accelerate", *words])
        with suppress(SystemExit):
            accelerate_cli.main()
        return capsys.readouterr().out

    path, shown = config_file(tmp_path, TYPED), printed_by("launch", "--help")
    assert "--ddp_comm_state_option" in shown and "batched_power_sgd" in shown
    assert "updated" in printed_by("config", "update", "--config_file", path)
    assert "Power-SGD" in printed_by("env", "--config_file", path)


def test_a_placeholder_for_a_hook_is_refused_unless_a_flag_or_a_variable_replaces_it(tmp_path, monkeypatch):
    section = "{ddp_comm_hook: $HOOK, ddp_comm_state_option: $OPTIONS, ddp_bucket_cap_mb: $CAP}"
    text = f"num_processes: 2\nddp_config: {section}"
    monkeypatch.setenv("ACCELERATE_DDP_BUCKET_CAP_MB", "3")
    settings = Settings.from_layers(launch_layers(launch_arguments(text, "--ddp_comm_hook fp16", tmp_path)))
    assert (settings.hook, settings.bucket_cap_mb) == ("fp16", 3)
    with pytest.raises(ValueError, match="HOOK.*config file"):
        launch_arguments(text, "", tmp_path)
