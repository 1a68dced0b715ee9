import json
import sys

import pytest
import torch

from accelerate.comm_hooks.config.table import HOOKS
from accelerate.comm_hooks.features.bench.table import add_ratios, candidates_of, format_table
from accelerate.comm_hooks.features.report.advice import recommend
from accelerate.commands.comm_bench import comm_bench_command, comm_bench_command_parser

from ...commands import ACCELERATE, finish, run, start, torchrun
from ...ranks import free_port


OWN_CODE = """
import torch

def workload(device):
    model = torch.nn.Linear(64, 64).to(device)
    return model, torch.optim.SGD(model.parameters()), lambda model: model(torch.randn(4, 64, device=device)).sum()

def broken(state, bucket):
    raise KeyError("no luck")
"""


@pytest.mark.slow
def test_it_launches_its_ranks_and_times_every_hook(tmp_path):
    pytest.importorskip("matplotlib")
    sizes = ["--width", 64, "--layers", 1, "--steps", 3]
    files = ["--json", tmp_path / "report.json", "--plot", tmp_path / "report.png"]
    flags = ["--cpu", "--num_processes", 2, "--main_process_port", 0, "--ddp_comm_hook", "int2"]
    output = run([*ACCELERATE, "comm-bench", *flags, *sizes, *files])
    report = json.loads((tmp_path / "report.json").read_text())
    rows = {row["hook"]: row for row in report["results"]}
    assert set(rows) == {"floor", *HOOKS} and all(row["step_ms"] > 0 for row in rows.values())
    exactness = ["no", "fp16", "int8", "int4", "int2"]
    assert sorted(exactness, key=lambda name: -rows[name]["bytes_per_step"]) == exactness
    assert sorted(exactness, key=lambda name: rows[name]["gradient_error"]) == exactness
    assert rows["power_sgd"]["bytes_per_step"] < rows["int4"]["bytes_per_step"]
    assert report["world_size"] == 2 and report["link"]["mbit_per_s"] > 0 and "100%" in output
    assert "`auto` chose `" in output and "No GPU" not in output
    assert (f"--ddp_comm_hook {report['recommendation']}" if report["recommendation"] else "No hook pays") in output
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_two_launchers_are_two_machines(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_CODE)
    cluster = ["--num_machines", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    flags = ["--cpu", "--num_processes", 4, *cluster, "--ddp_comm_state_option", "within_node=bf16"]
    flags += ["--workload", "mine:workload", "--hooks", "fp16", "--json", "report.json"]
    machines = [start([*ACCELERATE, "comm-bench", *flags, "--machine_rank", rank], cwd=tmp_path) for rank in (0, 1)]
    output, _ = map(finish, machines)
    report = json.loads((tmp_path / "report.json").read_text())
    _, plain, fp16 = report["results"]
    assert "2 machines of 2 ranks" in output and "MB between" in output and report["nodes"] == [[0, 1], [2, 3]]
    assert plain["bytes_between_nodes"] == plain["bytes_within_node"] == 3 * 65 * 64
    assert fp16["options"] == {"within_node": "bf16"}
    assert 0 < fp16["bytes_between_nodes"] < fp16["bytes_within_node"] < plain["bytes_within_node"]


@pytest.mark.slow
def test_a_users_workload_with_sharded_gradients_and_a_failing_hook_under_torchrun(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_CODE)
    flags = ["--workload", "mine:workload", "--hooks", "mine:broken,mine:absent,bf16,int8", "--json", "report.json"]
    command = [*torchrun(), "-m", "accelerate.commands.comm_bench", *flags]
    output = run(command, {"ACCELERATE_DDP_SHARD_GRADIENTS": "true"}, cwd=tmp_path)
    _, plain, broken, absent, bf16, int8, both = json.loads((tmp_path / "report.json").read_text())["results"]
    assert "no luck" in broken["error"] and "Cannot import" in absent["error"] and "failed: " in output
    assert ("No GPU" in output) != torch.accelerator.is_available()
    # Half of the bytes are the updated weights, which stay exact.
    assert [row["bytes_per_step"] / (65 * 64) for row in (plain, bf16)] == pytest.approx([4, 3], rel=0.02)
    assert both["options"] == {"weights": "int8"} and both["bytes_per_step"] < int8["bytes_per_step"] / 2


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--cpu"], "one process"),
        (["--hooks", "int9"], "Did you mean"),
        (["--width", "50"], "multiple of 32"),
        (["--steps", "0"], "at least 1"),
        (["--workload", "a:b", "--layers", "2"], "cannot go with"),
        (["--json", "/no/such/folder/report.json"], "Cannot write"),
        (["--plot", "report.png"], "pip install matplotlib"),
        (["--allow_writes"], "needs a script"),
        (["--cpu", "train.py"], "no script 'train.py'"),
        (["--cpu", "--no_python", "ls"], "needs a Python one"),
        (["--batch_size", "2", __file__], "put it after the script"),
    ],
)
def test_bad_flags_are_refused_before_any_rank_starts(flags, words, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match=words):
        comm_bench_command(comm_bench_command_parser().parse_args(flags))


@pytest.mark.parametrize(
    "times, spread, expected",
    [
        ({"fp16": 60, "int8": 41, "int4": 40, "power_sgd": 20}, 1, "int8"),
        ({"fp16": 60, "int8": 50, "int4": 40, "int2": 20}, 1, "int4"),
        ({"fp16": 98, "int8": 105, "int4": 110, "power_sgd": 20}, 1, None),
        ({"fp16": 90, "int2": 20}, 30, None),
    ],
)
def test_the_recommendation(times, spread, expected):
    rows = [
        {"hook": hook, "options": {}, "step_ms": step, "spread_ms": spread, "gradient_error": order, "error": None}
        for order, (hook, step) in enumerate({"floor": 15, "no": 100, **times}.items())
    ]
    hook, advice = recommend(candidates_of(rows), "plain DDP")
    assert hook == expected and "known to cost loss" in advice
    assert (f"launch --ddp_comm_hook {expected} ..." if expected else "Keep plain DDP") in advice


@pytest.mark.parametrize("floor, drifts", [(101, False), (120, True)])
def test_a_floor_above_plain_ddp_is_called_out(floor, drifts):
    shared = {"spread_ms": 1, "gradient_error": None, "bytes_per_step": 0, "error": None}
    rows = [{"hook": "floor", "step_ms": floor, **shared}, {"hook": "no", "step_ms": 100, **shared}]
    add_ratios(rows)
    assert ("timings drift" in format_table(rows)) == drifts
