"""`accelerate comm-bench train.py`."""

import json
import os
import signal
import time

import psutil
import pytest
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from accelerate.comm_hooks.features.bench.script.messages import Plan
from accelerate.comm_hooks.features.bench.script.runner import ScriptError, ScriptRunner
from accelerate.comm_hooks.runtime.torch_internals import default_group, group_store
from accelerate.commands.comm_bench import comm_bench_command_parser

from ...commands import ACCELERATE, SCRIPTS, finish, run, start
from ...ranks import free_port, on_ranks


SCRIPT = str(SCRIPTS / "timed.py")
BYTES = 4 * 101 * 100
ON_CPUS = [*ACCELERATE, "comm-bench", "--cpu", "--num_processes", 2]


def rows_in(folder):
    return {row["hook"]: row for row in json.loads((folder / "report.json").read_text())["results"]}


def test_on_two_machines_with_accumulation_and_a_hook_that_fails(tmp_path):
    cluster = ["--num_machines", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    own = ["--hooks", "bf16,fp16", "--steps", 3, "--json", "report.json", SCRIPT, "--steps", 6, "--json", "bf16"]
    machines = [start([*ON_CPUS, *cluster, "--machine_rank", rank, *own], cwd=tmp_path) for rank in (0, 1)]
    first, second = map(finish, machines)
    floor, plain, bf16, fp16 = rows_in(tmp_path).values()
    assert floor["bytes_per_step"] == 0 and plain["bytes_between_nodes"] == BYTES and plain["steps"] == 3
    assert fp16["bytes_per_step"] == pytest.approx(BYTES / 2, rel=0.01) and 0 < fp16["gradient_error"] < 1e-3
    assert bf16["error"] == "KeyError: 'no luck'" and fp16["speedup"] == plain["step_ms"] / fp16["step_ms"]
    assert first.index("About to start") < first.index("no, starting") < first.index("2 machines of 1 rank")
    assert "About to start" in second and not (tmp_path / "saved at exit").exists()


@pytest.mark.skipif(not hasattr(FSDPModule, "set_custom_all_gather"), reason="FSDP2 takes hooks from torch 2.9 on")
def test_a_module_under_fsdp2(tmp_path):
    flags = ["--use_fsdp", "--main_process_port", free_port(), "--hooks", "int8,power_sgd", "--json", "report.json"]
    variables = {"PYTHONPATH": os.pathsep.join([str(SCRIPTS), os.environ.get("PYTHONPATH", "")])}
    output = run([*ON_CPUS, *flags, "--steps", 2, "-m", "timed"], variables, cwd=tmp_path)
    rows = rows_in(tmp_path)
    assert rows.pop("power_sgd")["error"] == "it does not work under FSDP2" and "plain FSDP2" in output
    sent = [rows[name]["bytes_per_step"] for name in ("floor", "int8+weights", "int8", "no")]
    assert sent == sorted(set(sent)) and not list(tmp_path.glob("saved*"))


def status_after(folder, steps, *arguments):
    os.chdir(folder)
    store = dist.PrefixStore(folder.name, group_store(default_group()))
    return ScriptRunner([SCRIPT, *arguments], store, dist.get_rank(), 2).run(Plan("no", "no", {}, steps, None), id)


def test_a_step_in_which_one_rank_compiles_is_not_timed(tmp_path):
    statuses = on_ranks(status_after, tmp_path, 3, "--steps", "20", "--json", "recompiles")
    on_ranks(os.chdir, os.getcwd())
    assert [(status.step, status.row["steps"]) for status in statuses] == [(7, 3)] * 2
    assert statuses[0].row["bytes_per_step"] == BYTES


def refusal(folder, *arguments):
    with pytest.raises(ScriptError) as caught:
        status_after(folder, 6, *arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    "arguments, words, saves",
    [
        (["--steps", "4"], "to its end after 4 optimizer steps", True),
        (["--json", "unprepared"], "Call `prepare`", False),
        (["--json", "fixed"], "its own communication hook in Python", False),
    ],
)
def test_every_rank_learns_why_a_script_cannot_be_timed(arguments, words, saves, tmp_path):
    errors = on_ranks(refusal, tmp_path, *arguments)
    assert all(words in error for error in errors) and (tmp_path / "saved at exit").exists() == saves
    on_ranks(os.chdir, os.getcwd())


def test_a_script_that_fails_on_one_rank(tmp_path):
    output = run([*ON_CPUS, "--main_process_port", free_port(), SCRIPT, "--json", "crash"], None, False, tmp_path)
    assert "The script failed on rank 1, after 1 optimizer steps" in output and output.count("Traceback") == 1


def test_ctrl_c_leaves_no_process(tmp_path):
    bench = start([*ON_CPUS, "--main_process_port", free_port(), SCRIPT, "--json", "hang"], cwd=tmp_path)
    while len(list(tmp_path.glob("waiting*"))) < 2 and bench.poll() is None:
        time.sleep(0.1)
    family = psutil.Process(bench.pid).children(recursive=True)
    os.killpg(bench.pid, signal.SIGINT)
    assert "Traceback" not in finish(bench, succeeds=False) and len(family) == 6
    assert not [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    assert not list(tmp_path.glob("saved*"))


@pytest.mark.parametrize(
    "words, launcher_flags, script",
    [
        (
            "--steps 2 --ddp_comm_report a.py --help --steps 9",
            ["--ddp_comm_report"],
            ["a.py", "--help", "--steps", "9"],
        ),
        ("--config_file a.py --steps=2 a.py -- x", ["--config_file", "a.py"], ["a.py", "--", "x"]),
        ("--mixed_precision bf16 --steps 2", ["--mixed_precision", "bf16"], []),
    ],
)
def test_all_after_the_script_is_the_scripts(words, launcher_flags, script):
    args = comm_bench_command_parser().parse_args(words.split())
    assert (args.steps, args.launcher_flags, args.script) == (2, launcher_flags, script)
