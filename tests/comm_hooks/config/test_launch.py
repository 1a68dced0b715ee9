"""Flags, config files and variables, through the real launchers."""

import json
import os
import sys
from contextlib import suppress

import pytest
import torch

from accelerate import DistributedDataParallelKwargs
from accelerate.comm_hooks.config.settings import Settings
from accelerate.commands import accelerate_cli
from accelerate.commands import launch as launch_module
from accelerate.commands.launch import launch_command_parser
from accelerate.commands.launch_ddp import launch_layers
from accelerate.test_utils.scripts import check_comm_hooks
from accelerate.utils import clear_environment, prepare_multi_gpu_env, prepare_simple_launcher_cmd_env

from ..commands import (
    ACCELERATE,
    HAS_GPUS,
    ROOT,
    SCRIPTS,
    finish,
    launch,
    launch_arguments,
    run,
    start,
    torchrun,
    validated,
)
from ..ranks import free_port, on_new_ranks


CHECK = ["-m", "accelerate.test_utils.scripts.check_launched_settings"]
HARDWARE = ["--multi_gpu" if HAS_GPUS else "--cpu", "--num_processes", "2"]
ON_CPUS = {} if HAS_GPUS else {"ACCELERATE_USE_CPU": "true"}
HEAD = "distributed_type: MULTI_CPU\nuse_cpu: true\nnum_processes: 2\nmixed_precision: no\n"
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


def both_passed(output):
    return all(f"Rank {rank} of 2 passed" in output for rank in (0, 1))


def config_file(folder, text):
    (folder / "config.yaml").write_bytes(("\ufeff" + HEAD + text).replace("\n", "\r\n").encode())
    return str(folder / "config.yaml")


@pytest.mark.skipif(not HAS_GPUS, reason="on CPUs, the rehearsal of the GPU check runs it")
def test_every_hook_under_accelerate_launch():
    output = run(launch(*HARDWARE, "-m", check_comm_hooks.__name__))
    assert both_passed(output) and "passed on cuda" in output


def test_the_cluster_check_passes_for_the_kinds_of_hook_that_the_rehearsal_leaves_out():
    assert on_new_ranks(check_comm_hooks.main, ["--hooks", "no", "fp16", "batched_power_sgd"]) == [(0, None)] * 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU the ranks do join")
def test_ranks_that_train_alone_are_told_the_fix():
    script = "import accelerate, torch; accelerate.Accelerator(comm_hook='int8').prepare(torch.nn.Linear(1, 1))"
    assert "set ACCELERATE_USE_CPU=true" in run([*torchrun(), "--no_python", sys.executable, "-c", script])


def test_variables_under_notebook_launcher():
    variables = {**ON_CPUS, "ACCELERATE_DDP_COMM_HOOK": "INT8"}
    output = run([sys.executable, SCRIPTS / "in_notebook.py", free_port()], variables)
    assert both_passed(output) and "int8, set by the environment" in output


def test_a_flag_drops_the_options_of_the_hook_that_it_overrides():
    variables = {"ACCELERATE_DDP_COMM_HOOK": "power_sgd", "ACCELERATE_DDP_COMM_STATE_OPTION": "exclude=*"}
    output = run(launch(*HARDWARE, "--ddp_comm_hook", "int4", *CHECK, "--expect", "int4"), variables)
    assert both_passed(output) and "int4, set by a launch flag" in output


def test_a_typed_file_on_two_machines(tmp_path):
    flags = ["--config_file", config_file(tmp_path, TYPED), "--num_machines", 2, "--main_process_ip", "127.0.0.1"]
    flags = [*ACCELERATE, "launch", "--main_process_port", free_port(), *flags]
    script = [*CHECK, "--expect", "power_sgd", "--options", json.dumps(OPTIONS)]
    machines = [start([*flags, "--machine_rank", rank, *script]) for rank in (0, 1)]
    first, second = map(finish, machines)
    assert "Rank 0 of 2 passed" in first and "set by the config file" in first and "Rank 1 of 2 passed" in second


def test_the_demo(tmp_path):
    (tmp_path / "my text.txt").write_text("The same few words, over and over. " * 100)
    demo = ["--config_file", ROOT / "examples/demo.yaml", ROOT / "examples/demo.py"]
    output = run([*ACCELERATE, "launch", *demo, "--steps", 20, "--text", tmp_path / "my text.txt"])
    last, first = (float(word) for word in output.split("Held-out loss: ")[1].split(".\n")[0].split()[::6])
    assert "Training on 2 ranks: 100%" in output and last < first / 2 and "7.2x fewer" in output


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
    monkeypatch.setenv("ACCELERATE_DDP_COMM_HOOK", "int2")
    assert settings() == ("int2", "the environment", {}, 3)
    assert settings("--ddp-comm-hook", "no", "--ddp_bucket_cap_mb", "8") == ("no", "a launch flag", {}, 8)


@pytest.mark.parametrize("text", ["", "ddp_config:\n", "ddp_config: {}\n", "ddp_config:\n  ddp_comm_hook:\n"])
def test_nothing_set_exports_nothing(text, tmp_path):
    args = validated("--config_file", config_file(tmp_path, text), "train.py")[0]
    assert not [name for name in prepare_simple_launcher_cmd_env(args)[1] if name.startswith("ACCELERATE_DDP")]


@pytest.mark.parametrize(
    "words, expected",
    [
        (["--ddp_shard_optimizer"], "true"),
        (["--ddp-shard-optimizer", "--cpu"], "true"),
        (["--ddp_shard_optimizer", "false"], "false"),
        ([], None),
    ],
)
def test_the_shard_flag_needs_no_value(words, expected):
    args = launch_command_parser().parse_args([*words, "train.py", "--ddp_shard_optimizer", "x"])
    assert (args.ddp_shard_optimizer, args.training_script) == (expected, "train.py")
    assert args.training_script_args == ["--ddp_shard_optimizer", "x"]


@pytest.mark.parametrize(
    "text, flags, words",
    [
        ("ddp_config:\n  ddp_com_hook: bf16\n", [], "Did you mean `ddp_comm_hook`"),
        ("ddp_comm_hook: bf16\n", [], "indented under `ddp_config:`"),
        ("dpp_config:\n  ddp_comm_hook: bf16\n", [], "Did you mean `ddp_config`"),
        ("ddp_config: bf16\n", [], "indented keys"),
        ("ddp_config:\n  ddp_comm_hook: bf16\n  ddp_comm_hook: int8\n", [], "twice"),
        ("", ["--ddp_comm_hook", "powersdg"], "Did you mean `power_sgd`.*--ddp_comm_hook"),
        ("", ["--ddp_comm_state_option", "matrix_approximation_rank=0"], "at least 1"),
        ("", ["--use_fsdp", "--ddp_shard_optimizer"], "FSDP"),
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
    settings = Settings.from_layers(launch_layers(launch_arguments(text, "--ddp_comm_hook int8", tmp_path)))
    assert (settings.hook, settings.bucket_cap_mb) == ("int8", 3)
    with pytest.raises(ValueError, match="HOOK.*config file"):
        launch_arguments(text, "", tmp_path)
